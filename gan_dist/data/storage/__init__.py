"""Files on a disk, behind a URL or inside containers, listed as one tree."""
