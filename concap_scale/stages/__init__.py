"""The three stages, in order."""

from concap_scale.store import RunStore

open_store = RunStore.open
find_store = RunStore.find
