//! Finds the part of a chain that is a function of one byte, such as a quantized swish, and so can be a table.

use crate::codegen::{Chain, Function, Instruction, Value};
use crate::tensor::DType;

/// A lookup and its conversions cost about as much as this many machine instructions.
pub(super) const LOOKUP_INSTRUCTIONS: usize = 4;

/// The instructions between two roundings to a byte, if they read nothing but the first byte and scalars.
#[derive(Clone, Copy)]
pub(super) struct Table {
    /// The position of the first rounding.
    pub first: usize,
    /// The position of the instruction whose value is rounded next.
    pub last: usize,
    /// What that value is rounded to.
    pub dtype: DType,
    /// Which of its kernel's tables it is.
    pub index: usize,
}

impl Table {
    /// The table that saves the most, if any saves enough. `cost` counts a function's machine instructions.
    pub(super) fn find(chain: &Chain, cost: impl Fn(Function) -> usize) -> Option<Self> {
        let roundings = || {
            chain.instructions.iter().enumerate().filter(|(_, each)| each.function == Function::NearestByte)
        };
        let stored = chain.dst.dtype().is_int8().then_some((chain.result, chain.dst.dtype()));
        let ends = roundings().map(|(_, rounding)| (rounding.arguments[0], DType::U8)).chain(stored);
        let tables = ends.flat_map(|(end, dtype)| {
            roundings().filter_map(move |(first, _)| match end {
                Value::Computed(after) if after > first + 1 => {
                    Some(Self { first, last: after - 1, dtype, index: 0 })
                }
                _ => None,
            })
        });
        let saved =
            |table: &Self| table.replaced(chain).iter().map(|each| cost(each.function)).sum::<usize>();
        tables
            .filter(|table| table.is_closed(chain) && saved(table) > 2 * LOOKUP_INSTRUCTIONS)
            .max_by_key(saved)
    }

    pub(super) fn replaced<'a>(&self, chain: &'a Chain) -> &'a [Instruction] {
        &chain.instructions[self.first..=self.last]
    }

    /// Whether only the byte goes in, and only the rounded value comes out.
    fn is_closed(&self, chain: &Chain) -> bool {
        let is_inside = |value: &Value| match *value {
            Value::Computed(after) => after > self.first,
            Value::Load(_) => false,
            Value::Scalar(_) => true,
        };
        let readers = |position: usize| chain.reads_from(self.last + 1, Value::Computed(position + 1));
        self.replaced(chain)[1..].iter().flat_map(|each| &each.arguments).all(is_inside)
            && (self.first..=self.last).map(readers).sum::<usize>() == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_function_of_one_byte_is_a_table() {
        let stored = |chain: &str| {
            let problem = format!("linear 8x16:16x16 s8:{chain}").parse().unwrap();
            Table::find(&Chain::after_accumulators(&problem, &[]).unwrap(), |_| 9).map(|table| table.dtype)
        };
        assert_eq!(stored("s8 requantize+sigmoid+requantize+mul:x1:x"), Some(DType::S8));
        assert_eq!(stored("f32 requantize+gelu+requantize+add"), Some(DType::U8));
        assert_eq!(stored("f32 requantize+gelu"), None);
        assert_eq!(stored("s8 requantize+add+gelu"), None);
        assert_eq!(stored("s8 requantize+sigmoid+mul:x0:x"), None);
    }
}
