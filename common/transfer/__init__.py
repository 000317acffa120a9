"""KV on its way between two pools."""
