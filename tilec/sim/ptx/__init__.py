"""PTX as text and as number formats. Nothing here executes."""
