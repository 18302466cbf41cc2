// Pictures. A session holds their ids, and their data URLs are in IndexedDB, since they would fill localStorage.

const pictureUrls = new Map();

const settled = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

async function pictureStore(use) {
  const opening = indexedDB.open(PREFIX);
  opening.onupgradeneeded = () => opening.result.createObjectStore("pictures");
  const database = await settled(opening);
  return settled(use(database.transaction("pictures", "readwrite").objectStore("pictures"))).finally(() => database.close());
}

async function pictureUrl(id) {
  if (!pictureUrls.has(id)) pictureUrls.set(id, await pictureStore((store) => store.get(id)).catch(() => undefined));
  return pictureUrls.get(id);
}

// The file is sent as it is, so the answer is the one that a program would get.
async function readPicture(file) {
  const most = info.limits.max_picture_bytes * 3 / 4; // in base64
  if (file.size > most) throw new Error(`${file.name} is over the server's limit of ${(most / 2 ** 20).toFixed(1)} MiB.`);
  const unreadable = new Error(`${file.name} is not a PNG, JPEG, WebP or GIF picture.`);
  const head = new TextDecoder("latin1").decode(await file.slice(0, 12).arrayBuffer());
  const kind = Object.entries({ png: /^.PNG/s, jpeg: /^ÿØ/, gif: /^GIF8/, webp: /^RIFF....WEBP/s }).find(([, start]) => start.test(head));
  if (!kind) throw unreadable;
  const url = await new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(unreadable) });
    reader.readAsDataURL(file.slice(0, file.size, `image/${kind[0]}`));
  });
  const id = newId();
  pictureUrls.set(id, url);
  return id;
}

// After a session that has them is saved, so that no other tab takes them for unused.
function keepPictures(ids) {
  const keep = (id) => pictureStore((store) => store.put(pictureUrls.get(id), id));
  return Promise.all(ids.filter((id) => pictureUrls.get(id)).map(keep))
    .catch(() => warn("The browser did not store a picture, so a reload would lose it."));
}

async function forgetUnusedPictures() {
  const ids = await pictureStore((store) => store.getAllKeys()).catch(() => []);
  const used = new Set([session, ...storedSessions()].flatMap(picturesIn));
  for (const id of ids.filter((each) => !used.has(each))) await pictureStore((store) => store.delete(id));
}

function showPictures(list, ids, remove) {
  list.replaceChildren();
  ids.forEach((id, index) => {
    const item = append(list, "li"), image = Object.assign(append(item, "img"), { alt: `Picture ${index + 1}` });
    image.onload = keepInView;
    pictureUrl(id).then((url) => url && (image.src = url));
    if (remove) Object.assign(addButton(item, "×", () => remove(id)), { className: "", ariaLabel: `Remove picture ${index + 1}` });
  });
}
