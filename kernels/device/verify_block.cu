// Verifies drafts with `kByBlock`. As a kernel of its own, that costs other calls nothing.

#include "verify.cuh"

KERNEL verify_block(const VerifyArgs args) { verify_position(args); }
