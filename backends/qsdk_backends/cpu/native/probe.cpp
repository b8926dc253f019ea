// Prints the instruction sets that this processor has, for build.py, which defines QSDK_ISAS as a list of ISA(name).
#include <stdio.h>

#include "processor.h"

int main() {
  const qsdk::Processor has;
#define ISA(NAME) \
  if (has.NAME) puts(#NAME);
  QSDK_ISAS
}
