"""From a file's bytes to pixels: decoding, colour, depth, clips, crops, and how levels are coded."""
