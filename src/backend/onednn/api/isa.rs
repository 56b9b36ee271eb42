//! What an engine's instruction set means for exact 8-bit products.

use super::onednn_sys as sys;

#[derive(Clone, Copy, PartialEq)]
pub(in super::super) enum Isa {
    /// An x86-64 processor, with a bit for each extension that oneDNN may use.
    X86(sys::dnnl_cpu_isa_t),
    /// Any other processor. oneDNN numbers Arm's extensions with x86's values, so its number says nothing here.
    OtherCpu,
    Gpu,
}

impl Isa {
    /// `architecture` is Rust's name for it, and `number` is the result of `dnnl_get_effective_cpu_isa`.
    pub fn of_cpu(architecture: &str, number: sys::dnnl_cpu_isa_t) -> Self {
        if architecture == "x86_64" { Self::X86(number) } else { Self::OtherCpu }
    }

    fn has(self, wanted: sys::dnnl_cpu_isa_t) -> bool {
        matches!(self, Self::X86(bits) if bits & wanted == wanted)
    }

    pub fn has_avx512(self) -> bool {
        self.has(sys::dnnl_cpu_isa_avx512_core)
    }

    pub fn has_vnni(self) -> bool {
        self.has(sys::dnnl_cpu_isa_avx2_vnni) || self.has(sys::dnnl_cpu_isa_avx512_core_vnni)
    }

    /// Whether its 8-bit kernels add pairs of products in 16 bits, with saturation. Only x86 without VNNI does.
    pub fn saturates(self) -> bool {
        matches!(self, Self::X86(_)) && !self.has_vnni()
    }

    /// Whether it is an x86 processor with neither VNNI nor AVX-512.
    pub fn is_avx2_at_most(self) -> bool {
        self.saturates() && !self.has_avx512()
    }

    /// Whether the implementation of this name adds any 8-bit products exactly. A processor with VNNI still falls
    /// back on kernels that do not use it.
    pub fn sums_exactly(self, implementation: &str) -> bool {
        let lacks_vnni = implementation.ends_with("sse41")
            || implementation.ends_with("avx2") && !self.has(sys::dnnl_cpu_isa_avx2_vnni);
        implementation.contains("ref") || !(self.saturates() || lacks_vnni)
    }

    /// Whether its fast kernels are known to read and write `bf16`.
    pub fn has_bf16(self) -> bool {
        self == Self::Gpu || self.has_avx512()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arms_numbers_are_not_read_as_x86_extensions() {
        // ASIMD, SVE-256 and SVE-512 share their numbers with SSE4.1, AVX2 and AVX-512.
        for (number, x86_has_bf16) in [(0x1, false), (0x7, false), (0x27, true)] {
            let (x86, arm) = (Isa::of_cpu("x86_64", number), Isa::of_cpu("aarch64", number));
            assert_eq!((x86.saturates(), x86.has_bf16()), (true, x86_has_bf16));
            assert_eq!((arm.saturates(), arm.has_bf16()), (false, false));
            assert!(arm.sums_exactly("gemm:jit") && !x86.sums_exactly("gemm:jit"));
        }
        // SVE-384 has the number of AVX2 with VNNI.
        assert!(Isa::of_cpu("x86_64", 0xf).has_vnni() && !Isa::of_cpu("aarch64", 0xf).has_vnni());
    }
}
