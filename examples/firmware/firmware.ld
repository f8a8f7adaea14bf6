/* Both of QEMU's boards have code at 0 and RAM at 0x20000000. The firmware has no variable that needs a first value. */
ENTRY(reset)
SECTIONS {
  .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
  .bss 0x20000000 (NOLOAD) : { *(.bss*) }
}
