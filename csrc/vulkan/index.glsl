// Resolves an index into an axis of LENGTH. One that is outside sets the stream's fault flag, and gives false.

bool resolve(int64_t index, out uint position) {
  if (index < 0) index += LENGTH;
  position = uint(index);
  if (index >= 0 && index < LENGTH) return true;
  store4(FAULT_FLAG, uvec4(1));
  return false;
}
