"""The fused logits GEMM, dgrad and wgrad, and the kernels around them or around cuBLAS's GEMMs."""
