// Somebody else's XDP program, which passes everything.
__attribute__((section("xdp"))) int pass(void) { return 2; }
