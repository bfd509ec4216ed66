// The persistent state that this browser's tabs share. It never contains a true answer.
//
//   receipt   a random idempotency key for the current person's report
//   answered  whether that person's report has been drawn
//   unsent    the reports whose arrival the server has not yet confirmed
//
// It is in IndexedDB because transactions there run one at a time. With localStorage, two tabs could both
// read "not answered", and both draw.

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("evenhand-form");
  request.onupgradeneeded = () => request.result.createObjectStore("form");
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

export function createReceipt() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Apply `change` to the state in one transaction, and return the new state once it is committed. */
export async function updateState(change) {
  const transaction = (await database).transaction("form", "readwrite", { durability: "strict" });
  const store = transaction.objectStore("form");
  let state;
  store.get("state").onsuccess = ({ target }) => {
    state = target.result ?? { receipt: createReceipt(), answered: false, unsent: [] };
    change(state);
    store.put(state, "state");
  };
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(state);
    transaction.onabort = () => reject(transaction.error);
  });
}
