"""The HTTP process. It never imports torch, so no import or collective can delay a probe."""
