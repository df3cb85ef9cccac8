"""LittleBit, which finds and trains binary low-rank factors."""
