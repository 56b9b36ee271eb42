//! Prints Hopper's `wgmma` instruction. Inline assembly must list each accumulator, which C++ templates cannot do.

use std::fmt;
use std::sync::LazyLock;

use crate::tensor::DType;

/// For each accumulator that a thread can have: its name, and its constraint as a float and as an integer. They are
/// printed once, since a session prints its kernels again for each new shape.
static ACCUMULATORS: LazyLock<[Vec<String>; 3]> = LazyLock::new(|| {
    let constraints = |kind| (0..128).map(|index| format!("\"+{kind}\"(acc[{index}])")).collect();
    [(0..128).map(|index| format!("%{index}")).collect(), constraints('f'), constraints('r')]
});

/// A static member function `wgmma(acc, a, b, accumulate)` that multiplies 64 rows by `columns`, over 32 bytes of K.
pub(super) struct Wgmma {
    /// The element types of A and B. Both are 8-bit, or the same 16-bit float.
    pub types: [DType; 2],
    pub columns: usize,
    /// Whether the accumulators are declared as `f32`, rather than as the `u32` bits of either type of sum.
    pub declares_floats: bool,
    /// Whether A is a `uint4` of fragments, rather than the descriptor of a matrix in shared memory as B is.
    pub a_in_registers: bool,
    /// Whether B's columns are contiguous in shared memory, rather than its K. Only floats allow that.
    pub b_is_transposed: bool,
}

impl fmt::Display for Wgmma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { types: [a, b], columns, .. }, count) = (self, self.columns / 2);
        let (depth, ptx_type) = if a.is_float() { (16, "f32") } else { (32, "s32") };
        let [names, floats, integers] = &*ACCUMULATORS;
        let (element, constraints) = if self.declares_floats { ("f32", floats) } else { ("u32", integers) };
        let (names, acc) = (names[..count].join(", "), constraints[..count].join(", "));
        let [accumulate, b_name, a0, a1, a2, a3] = [0, 1, 2, 3, 4, 5].map(|operand| count + operand);
        let (a_type, a_names, a_operands) = match self.a_in_registers {
            true => (
                "uint4",
                format!("{{%{a0}, %{a1}, %{a2}, %{a3}}}"),
                r#""r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)"#,
            ),
            false => ("u64", format!("%{a0}"), r#""l"(a)"#),
        };
        // Floats take a sign for each operand, and a transposition for each that is in shared memory.
        let immediates = match (a.is_float(), self.a_in_registers) {
            (false, _) => String::new(),
            (true, true) => format!(", 1, 1, {}", u8::from(self.b_is_transposed)),
            (true, false) => format!(", 1, 1, 0, {}", u8::from(self.b_is_transposed)),
        };
        write!(
            f,
            r#"DEVICE static void wgmma({element} (&acc)[{count}], {a_type} a, u64 b, bool accumulate) {{
  asm volatile("{{ .reg .pred accumulate; setp.ne.u32 accumulate, %{accumulate}, 0;"
    " wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{ptx_type}.{a}.{b} {{{names}}}, {a_names}, %{b_name}, accumulate{immediates}; }}"
    : {acc} : "r"(u32(accumulate)), "l"(b), {a_operands});
}}"#
        )
    }
}
