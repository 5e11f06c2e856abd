"""Pictures, clips and sound: reading what clients send, and writing what models make."""
