//! Prints a [`Chain`] as the C++ type that epilogue.cuh evaluates.

use super::table::Table;
use crate::codegen::{Arithmetic, Chain, Function, Instruction, Value};
use crate::op::{Binary, Unary};
use crate::tensor::DType;

/// A `Chain` of epilogue.cuh. Its scalars are launch arguments, so chains that differ only in those share their code.
pub(super) fn print(chain: &Chain, table: Option<Table>) -> String {
    let (number, namespace) = match chain.arithmetic {
        Arithmetic::Real => ("f32", "real"),
        Arithmetic::Integer => ("s64", "integer"),
    };
    let value = |value: &Value| match value {
        Value::Computed(index) => format!("Value<{index}>"),
        Value::Load(index) => format!("Load<{index}>"),
        Value::Scalar(index) => format!("Scalar<{index}>"),
    };
    let step = |name: &str, arguments: &[Value]| {
        format!("Step<{namespace}::{name}, {}>", Vec::from_iter(arguments.iter().map(value)).join(", "))
    };
    let print = |steps: &[String], result: Value| {
        let steps = String::from_iter(steps.iter().map(|step| format!(",\n    {step}")));
        format!("Chain<{number}, {}, {}, {}{steps}>", chain.scalars.len(), chain.complemented, value(&result))
    };
    let instruction = |(position, each): (usize, &Instruction)| match each.function {
        Function::Binary(Binary::Div) if is_rounded_to_a_byte(chain, position) => {
            step("fast_div", &each.arguments)
        }
        function => step(function_name(function), &each.arguments),
    };
    let mut steps = Vec::from_iter(chain.instructions.iter().enumerate().map(instruction));
    let Some(Table { first, last, dtype, index }) = table else { return print(&steps, chain.result) };

    // Two chains are printed: `function` fills the table from a byte, and `steps` looks its value up. Both keep the
    // steps that they no longer need, so that values keep their numbers, and the compiler drops those.
    let (rounding, mut function) = (&chain.instructions[first], steps[..=last].to_vec());
    function[..first].fill(step(Function::NanToZero.name(), &[Value::Computed(0)]));
    function[first] = step(rounding.function.name(), &[Value::Computed(0), rounding.arguments[1]]);
    steps[last] = format!("Step<look_up<{dtype}, {index}>, {}>", value(&rounding.arguments[0]));
    format!(
        "Tabulated<{},\n  {}, {dtype}, {index}>",
        print(&steps, chain.result),
        print(&function, Value::Computed(last + 1))
    )
}

/// Whether the value of the instruction at `position` is only scaled, shifted and clamped on its way to roundings to a
/// byte, so that its last bits matter only at a tie.
fn is_rounded_to_a_byte(chain: &Chain, position: usize) -> bool {
    use Binary::{Add, Max, Min, Mul};
    let mut inexact = vec![Value::Computed(position + 1)];
    for (later, Instruction { function, arguments }) in
        chain.instructions.iter().enumerate().skip(position + 1)
    {
        match function {
            _ if !arguments.iter().any(|argument| inexact.contains(argument)) => {}
            Function::NearestByte => {}
            Function::Fma | Function::NanToZero | Function::Binary(Add | Mul | Min | Max) => {
                inexact.push(Value::Computed(later + 1));
            }
            _ => return false,
        }
    }
    chain.arithmetic == Arithmetic::Real && (chain.dst.dtype().is_int8() || !inexact.contains(&chain.result))
}

/// A function's name in functions.cuh.
fn function_name(function: Function) -> &'static str {
    match function {
        Function::Binary(Binary::And) => "logical_and",
        Function::Binary(Binary::Or) => "logical_or",
        Function::Unary(Unary::Narrow(DType::F16)) => "nearest_f16",
        Function::Unary(Unary::Narrow(_)) => "nearest_bf16",
        _ => function.name(),
    }
}

/// Roughly what a function costs.
pub(super) fn machine_instructions(function: Function) -> usize {
    match function.name() {
        "pow" => 45,
        "fmod" | "remainder" | "floor_divide" | "erf" | "tanh" | "log" | "sin" | "cos" | "atan" => 22,
        "exp" | "div" | "sqrt" => 12,
        "gelu" => 9,
        "sigmoid" | "silu" | "gelu_tanh" => 7,
        "round_and_add" | "nearest_byte" | "hardswish" | "leaky_relu" | "nan_to_zero" => 2,
        _ => 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_division_is_approximate_only_if_nothing_but_roundings_to_bytes_see_it() {
        let is_approximate = |text: &str| {
            let problem = format!("softmax 4x4 f32:{text} arg0.type=f32").parse().unwrap();
            print(&Chain::after_op(&problem).unwrap(), None).contains("fast_div")
        };
        assert!(is_approximate("s8 div+relu"));
        assert!(is_approximate("f32 div+requantize+exp"));
        assert!(!is_approximate("f32 div"));
        assert!(!is_approximate("s8 div+floor"));
        assert!(!is_approximate("s8 div+requantize+floor:x1+add:x2:x"));
    }
}
