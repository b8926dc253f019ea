// What a kernel asks of the runtime. It includes nothing, which keeps the build of each kernel short.
#pragma once

namespace emulator {

struct Coordinates {
  unsigned x, y, z;
};

// The members have the names of Metal's attributes.
struct Position {
  Coordinates threadgroup_position_in_grid;
  unsigned thread_index_in_threadgroup, simdgroup_index_in_threadgroup, thread_index_in_simdgroup;
};

struct Matrix {
  float values[8][8];
};

void run_thread(const Position& at, void* const* buffers);  // the kernel

void share(void* memory, unsigned long bytes);  // declares an array of threadgroup memory
void barrier(int line);
void shuffle_xor(float (&values)[4], unsigned mask, int line);

void fill(Matrix& matrix, float value);
void load(Matrix& matrix, const float* from, unsigned long pitch);
void store(const Matrix& matrix, float* to, unsigned long pitch);
void multiply_accumulate(Matrix& d, const Matrix& a, const Matrix& b, const Matrix& c);

float from_half(unsigned short bits);
unsigned short to_half(float value);
unsigned short to_bfloat(float value);

}  // namespace emulator
