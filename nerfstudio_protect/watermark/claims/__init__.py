"""Claims: signed evidence that a third party can check without the key."""
