// Rust's standard library, and so tokenizers, imports this from bcryptprimitives.dll, which wine has only from 8.15 on.
unsigned char SystemFunction036(void* buffer, unsigned long size);  // RtlGenRandom

__declspec(dllexport) int ProcessPrng(void* buffer, unsigned long long size) { return SystemFunction036(buffer, size); }
