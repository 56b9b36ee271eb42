//! What the templates need to know of a device.

/// A device's limits, and the instructions that it has for 8-bit products.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    /// The most threads in a workgroup. It is a power of two, and at least 128.
    pub max_threads: usize,
    pub shared_bytes: usize,
    /// The size that a shader with cooperative matrices asks for.
    pub subgroup_size: usize,
    /// M, N and K of the largest cooperative matrices that multiply s8 by s8.
    pub matrix_shape: Option<[usize; 3]>,
    /// Whether the dot product of packed bytes is faster than plain integers.
    pub accelerates_dot_product: bool,
    pub keeps_subnormals: bool,
    /// Whether it is a driver that runs on the processor, such as lavapipe.
    pub is_software: bool,
    /// Roughly the workgroups that keep it busy. Vulkan does not say how many cores a device has.
    pub busy_workgroups: usize,
}

impl Target {
    /// The templates for integer products that it can run, the likely fastest first.
    pub fn tiers(&self) -> Vec<Tier> {
        let tiers = [
            (Tier::CooperativeMatrix, self.matrix_shape.is_some()),
            (Tier::DotProduct, self.accelerates_dot_product),
            (Tier::Scalar, true),
            (Tier::DotProduct, !self.accelerates_dot_product),
        ];
        tiers.into_iter().filter_map(|(tier, is_present)| is_present.then_some(tier)).collect()
    }
}

/// The instructions with which an integer GEMM multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    CooperativeMatrix,
    DotProduct,
    Scalar,
}

impl Tier {
    /// The name of its template.
    pub fn name(self) -> &'static str {
        match self {
            Self::CooperativeMatrix => "coopmat",
            Self::DotProduct => "dot",
            Self::Scalar => "scalar",
        }
    }
}
