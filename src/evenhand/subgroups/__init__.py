"""The search for subgroups in which errors or gaps concentrate."""
