// Shared by the kernels of the decoder's steps. A row is one token, and a threadgroup's y says which.
// The last of a kernel's sizes has bit i set if its buffer i was given; any other is bound to something, and never read.

struct Norm {
  float epsilon, offset;
};

inline bool has(long given, uint bit) { return (given >> bit & 1) != 0; }

inline float normed(float value, float squares, long width, Norm norm, device const Real* weights, long column) {
  return value / sqrt(squares / float(width) + norm.epsilon) * (float(weights[column]) + norm.offset);
}
