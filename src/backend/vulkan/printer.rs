//! Prints a [`Chain`] as GLSL: an epilogue that ends in a store, or a reader that gives an operand's real values.

use super::matrix::{Matrix, Split};
use super::shader::{Address, Shader};
use crate::codegen::{Arithmetic, Chain, Dialect, Function, Load, Memory, Value};
use crate::error::Result;
use crate::op::{Operand, Unary};
use crate::tensor::{DType, TensorDesc};

pub(super) fn type_name(arithmetic: Arithmetic) -> &'static str {
    match arithmetic {
        Arithmetic::Real => "float",
        Arithmetic::Integer => "int64_t",
    }
}

/// A number by its bits, so that no digit, infinity or NaN is lost.
pub(super) fn literal(arithmetic: Arithmetic, value: f64) -> String {
    match arithmetic {
        Arithmetic::Real => format!("FLOAT({:#x}u)", (value as f32).to_bits()),
        Arithmetic::Integer => format!("int64_t({:#x}ul)", value as i64),
    }
}

/// A function's name in functions.glsl.
pub(super) fn function_name(function: Function) -> String {
    match function {
        Function::Unary(Unary::Narrow(dtype)) => format!("op_nearest_{dtype}"),
        _ => format!("op_{}", function.name()),
    }
}

/// An expression that loads some words, and a statement that turns the variable `words` into numbers.
struct Access {
    load: String,
    decode: String,
}

impl Access {
    fn statement(&self) -> String {
        format!("  {{ uvec4 words = {}; {} }}\n", self.load, self.decode)
    }
}

impl Shader {
    /// Defines `Number`, `WIDTH` and `finish(row, column, values)`, which applies the chain to `width` columns and stores
    /// them. It needs an earlier `load_column_constants(column)`, which loads what is the same in every row.
    ///
    /// To have the loads of several rows in flight, a shader calls `fetch(row, column)` for each, and passes the `Fetched`
    /// to `finish` before the values. That holds `FETCHED_ACCESSES` accesses.
    pub(super) fn epilogue(&mut self, chain: &Chain, matrix: &Matrix, width: usize) -> Result<()> {
        let (mut constants, mut by_row) = (String::new(), Vec::new());
        for (index, load) in chain.loads.iter().enumerate() {
            let name = format!("chain_load{index}");
            let accesses = self.accesses(chain.arithmetic, load, &name, matrix, width)?;
            self.append(format_args!("Number {name}[WIDTH];"));
            match matrix.varies_by_row(&load.desc) {
                true => by_row.extend(accesses),
                false => constants.extend(accesses.iter().map(Access::statement)),
            }
        }
        let (mut fetches, mut loads) = (String::new(), String::new());
        for (index, Access { load, decode }) in by_row.iter().enumerate() {
            let held = format!("fetched.words[{index}]");
            fetches += &format!("  {held} = {load};\n");
            loads += &Access { load: held, decode: decode.clone() }.statement();
        }
        self.define("FETCHED_ACCESSES", by_row.len()).define("NEVER_NAN", chain.never_nan);
        self.append("struct Fetched { uvec4 words[max(FETCHED_ACCESSES, 1)]; };");
        self.append(format_args!(
            "Fetched fetch(uint row, uint column) {{\n  Fetched fetched;\n{fetches}  return fetched;\n}}"
        ));
        let first = match (chain.first_scale, chain.first_offset) {
            (1.0, 0.0) => "values[i]".into(),
            (scale, 0.0) => format!("op_mul(values[i], {})", literal(Arithmetic::Real, scale)),
            (scale, offset) => {
                let [scale, offset] = [scale, offset].map(|each| literal(Arithmetic::Real, each));
                format!("op_fma(values[i], {scale}, {offset})")
            }
        };
        let (steps, stores) = (steps(chain, "chain", &first), self.stores(chain, matrix, width)?);
        self.define("Number", type_name(chain.arithmetic)).define("WIDTH", width);
        self.append(format_args!("void load_column_constants(uint column) {{\n{constants}}}"));
        self.append(format_args!(
            "void finish(uint row, uint column, Fetched fetched, Number values[WIDTH]) {{\n{loads}{steps}{stores}}}\n\
             void finish(uint row, uint column, Number values[WIDTH]) {{ finish(row, column, fetch(row, column), values); }}\n"
        ));
        Ok(())
    }

    /// Defines `name(row, column, out values)`, which reads `width` columns of an operand broadcast to `dims`. For a
    /// width of 1 it also defines `name(row, column)`, which returns the value.
    pub(super) fn reader(
        &mut self,
        name: &str,
        (operand, dims): (&Operand, &[usize]),
        split: &Split,
        arithmetic: Arithmetic,
        width: usize,
    ) -> Result<()> {
        let unstored = TensorDesc::strided(arithmetic.dtype(), dims, &vec![0; dims.len()])?;
        let chain = Chain::new(Dialect::Scalar, arithmetic, Some(operand), &[], &unstored.into())?;
        self.chain_reader(name, &chain, &split.matrix(chain.tensors()), width)
    }

    /// As [`reader`](Self::reader), for the result of a chain that needs no value from the kernel.
    pub(super) fn chain_reader(
        &mut self,
        name: &str,
        chain: &Chain,
        matrix: &Matrix,
        width: usize,
    ) -> Result<()> {
        let (number, mut loads) = (type_name(chain.arithmetic), String::new());
        for (index, load) in chain.loads.iter().enumerate() {
            let array = format!("{name}_load{index}");
            loads += &format!("  {number} {array}[{width}];\n");
            loads.extend(
                self.accesses(chain.arithmetic, load, &array, matrix, width)?.iter().map(Access::statement),
            );
        }
        let steps = steps(chain, name, "0");
        self.append(format_args!(
            "void {name}(uint row, uint column, out {number} values[{width}]) {{\n{loads}{steps}}}"
        ));
        if width == 1 {
            self.append(format_args!(
                "{number} {name}(uint row, uint column) {{ {number} values[1]; {name}(row, column, values); \
                 return values[0]; }}\n"
            ));
        }
        Ok(())
    }

    /// Defines `name(row, column)`, which loads `bytes` neighbouring columns of an 8-bit operand as they are stored.
    pub(super) fn byte_reader(
        &mut self,
        name: &str,
        operand: &Operand,
        matrix: &Matrix,
        bytes: usize,
    ) -> Result<()> {
        let start = self.point_at((&operand.source).into(), &operand.desc, false)?;
        let address = address(&start, &operand.desc, matrix, 0);
        self.append(format_args!("uvec4 {name}(uint row, uint column) {{ return load{bytes}({address}); }}"));
        Ok(())
    }

    /// Loads `width` columns into `array`, in as few accesses as their alignment allows.
    fn accesses(
        &mut self,
        arithmetic: Arithmetic,
        Load { desc, memory, quant }: &Load,
        array: &str,
        matrix: &Matrix,
        width: usize,
    ) -> Result<Vec<Access>> {
        let (source, access) = match memory {
            Memory::Operand(source) => (source.into(), "load"),
            Memory::Destination => (Address::Destination, "reload"),
        };
        let (start, dtype) = (self.point_at(source, desc, false)?, desc.dtype());
        // One element of a tensor that is broadcast along the columns serves them all.
        let (length, served, element) = match matrix.vector_length(desc).min(width) {
            length if matrix.varies_by_column(desc) => (length, length, "int(i)"),
            _ => (1, width, "0"),
        };
        let mut value = format!("{}(decode_{dtype}(words, {element}))", type_name(arithmetic));
        if quant.zero_point != 0 {
            value = format!("op_sub({value}, {})", literal(arithmetic, quant.zero_point.into()));
        }
        let at = |first| Access {
            load: format!("{access}{}({})", length * dtype.size(), address(&start, desc, matrix, first)),
            decode: format!("UNROLLED(i, {served}) {array}[{first} + i] = {value};"),
        };
        Ok((0..width).step_by(served).map(at).collect())
    }

    /// Statements that round `values` to the result's type and store them.
    fn stores(&mut self, chain: &Chain, matrix: &Matrix, width: usize) -> Result<String> {
        let (start, dtype) = (self.point_at(Address::Destination, &chain.dst, true)?, chain.dst.dtype());
        let (length, size) = (matrix.vector_length(&chain.dst).min(width), dtype.size());
        let statement = |first: usize| {
            let element = |i: usize| {
                let (word, shift) = (i * size / 4, i * size % 4 * 8);
                let bits = format!("encode_{dtype}(values[{}])", first + i);
                match dtype {
                    DType::S64 => format!(" words.{} = {bits};", ["xy", "zw"][i]),
                    _ if shift == 0 => format!(" words[{word}] = {bits};"),
                    _ => format!(
                        " words[{word}] = bitfieldInsert(words[{word}], {bits}, {shift}, {});",
                        8 * size
                    ),
                }
            };
            let (elements, not) =
                (String::from_iter((0..length).map(element)), if chain.complemented { "~" } else { "" });
            let (bytes, address) = (length * size, address(&start, &chain.dst, matrix, first));
            format!("  {{ uvec4 words = uvec4(0);{elements} store{bytes}({address}, {not}words); }}\n")
        };
        Ok((0..width).step_by(length).map(statement).collect())
    }
}

/// The address of the element at `row` and `column + distance`.
fn address(start: &str, desc: &TensorDesc, matrix: &Matrix, distance: usize) -> String {
    let offset = matrix.offset(desc, &format!("(column + {distance}u)"));
    format!("{start} + uint64_t({offset}) * {}ul", desc.dtype().size())
}

/// A loop that sets each of `values` to the chain's result. `first` is the kernel's own value.
fn steps(chain: &Chain, name: &str, first: &str) -> String {
    let number = type_name(chain.arithmetic);
    let value = |value: &Value| match *value {
        Value::Computed(index) => format!("v{index}"),
        Value::Load(index) => format!("{name}_load{index}[i]"),
        Value::Scalar(index) => literal(chain.arithmetic, chain.scalars[index]),
    };
    let instructions = chain.instructions.iter().zip(1..).map(|(each, index)| {
        let arguments = Vec::from_iter(each.arguments.iter().map(value)).join(", ");
        format!("    {number} v{index} = {}({arguments});\n", function_name(each.function))
    });
    format!(
        "  UNROLLED(i, values.length()) {{\n    {number} v0 = {first};\n{}    values[i] = {};\n  }}\n",
        String::from_iter(instructions),
        value(&chain.result)
    )
}
