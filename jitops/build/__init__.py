"""From a recipe to an entry in the cache. Nothing here imports torch or touches a GPU."""
