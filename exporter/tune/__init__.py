"""`foredraft tune`: finding the fastest draft for a target on this machine, or that none is worth its memory."""
