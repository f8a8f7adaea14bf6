/* The tuned kernels are whole functions of assembly, so that no compiler or optimization level changes them. A layer's
   sizes reach the assembler as symbols, and it unrolls the loops and leaves out the cases that the layer lacks. */
#pragma GCC diagnostic ignored "-Woverlength-strings"
#define ASSEMBLY static __attribute__((naked, noinline, unused))
#define QUOTED(text) #text
#define TEXT(macro) QUOTED(macro)
#define SET(symbol, value) ".set .L" #symbol ", " #value "\n"
#define BY_SIZE(narrow, wide) ".if .Lsize == 1\n" narrow "\n .else\n" wide "\n .endif\n"

/* Adds a constant of up to 20 bits and either sign. */
#define ADD(reg, value) \
  ".set .Lby, " value "\n" \
  ".if .Lby < 0\n" ADD_PARTS("sub", reg, "(-.Lby)") ".else\n" ADD_PARTS("add", reg, ".Lby") ".endif\n"
#define ADD_PARTS(op, reg, value) \
  ".if " value " >> 12\n " op " " reg ", " reg ", #(" value " & ~4095)\n .endif\n" \
  ".if " value " & 4095\n " op "w " reg ", " reg ", #(" value " & 4095)\n .endif\n"

/* The register points `at` bytes into its data. Moves it on, if `offset` is more than `range` bytes further. */
#define REACH(reg, at, offset, range, beyond) \
  ".if " offset " - " at " > " range "\n" ADD(reg, offset " + " beyond " - " at) ".set " at ", " at " + .Lby\n .endif\n"
