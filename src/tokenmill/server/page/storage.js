// Conversations in IndexedDB. Each is a record of its own, so two tabs do not overwrite each other's.

const STORE = "conversations";

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

let database;

async function store(mode) {
  if (!database) {
    const opening = indexedDB.open("tokenmill", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: "id" });
    database = settled(opening);
  }
  return (await database).transaction(STORE, mode).objectStore(STORE);
}

async function change(action) {
  const { transaction } = action(await store("readwrite"));
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error); // as when the browser's quota is spent
  });
}

export const allConversations = async () => settled((await store("readonly")).getAll());
export const saveConversation = (conversation) => change((records) => records.put(conversation));
export const deleteConversation = (id) => change((records) => records.delete(id));
