// Verifies drafts token by token.

#include "verify.cuh"

KERNEL verify(const VerifyArgs args) { verify_position(args); }
