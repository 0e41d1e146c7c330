// What the browser keeps between page loads. Storage may be full or switched off, and the page then works without it.

function store(area) {
  const unsaved = new Map();
  return {
    get(name) {
      try {
        return unsaved.get(name) ?? JSON.parse(area().getItem(`einquery-${name}`));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        area().setItem(`einquery-${name}`, JSON.stringify(value));
        unsaved.delete(name);
      } catch {
        unsaved.set(name, value);
      }
    },
  };
}

export const tabStore = store(() => sessionStorage);

export const browserStore = store(() => localStorage);
