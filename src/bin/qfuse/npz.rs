//! NumPy's `.npz` files: named arrays in a zip archive.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::mem::ManuallyDrop;
use std::path::Path;

use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriterBuilder};
use qfuse::{DType, Element, Result, Tensor, TensorDesc, f16};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::console::invalid;

/// A zip entry's name has at most 65,535 bytes, of which `.npy` takes four.
const MAX_NAME_BYTES: usize = u16::MAX as usize - ".npy".len();
const BUFFER_BYTES: usize = 1 << 16;

/// An archive whose arrays are read on demand, so that those which nobody asks for may hold anything.
pub struct Npz<R> {
    archive: ZipArchive<R>,
}

impl Npz<BufReader<File>> {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path).map_err(invalid)?;
        if !path.is_file() {
            // A zip archive is read from its end, which a pipe does not allow.
            let mut copy = tempfile::tempfile().map_err(invalid)?;
            let mut start = Vec::new();
            (&file).take(6).read_to_end(&mut start).map_err(invalid)?;
            let rest = if start.starts_with(b"PK") { u64::MAX } else { 0 };
            io::copy(&mut start.chain(file.take(rest)), &mut copy).map_err(invalid)?;
            file = copy;
        }
        Self::new(BufReader::with_capacity(BUFFER_BYTES, file))
    }
}

impl<R: Read + Seek> Npz<R> {
    pub fn new(mut reader: R) -> Result<Self> {
        let mut magic = [0; 6];
        if reader.rewind().and_then(|()| reader.read_exact(&mut magic)).is_ok() && magic == *b"\x93NUMPY" {
            return Err(invalid(
                "it is an .npy file, whose one array has no name; \
                 save an .npz file with np.savez(path, input_name=array)",
            ));
        }
        let refusal = |cause| invalid(format_args!("it is cut off, or not an .npz file ({cause})"));
        Ok(Self { archive: ZipArchive::new(reader).map_err(refusal)? })
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.archive.file_names().filter_map(|name| name.strip_suffix(".npy")).map(Into::into).collect()
    }

    /// An array as `dtype`. Floats convert among each other, and so do integers whose values fit.
    pub fn tensor(&mut self, name: &str, dtype: DType) -> Result<Tensor> {
        let entry = self.archive.by_name(&format!("{name}.npy")).map_err(invalid);
        let tensor = entry.and_then(|entry| {
            let (stored_bytes, mut reader) = (entry.size(), BufReader::with_capacity(BUFFER_BYTES, entry));
            let tensor = decode(Array::new(&mut reader).map_err(invalid)?, stored_bytes, dtype)?;
            // The archive compares its checksum when an entry has been read to the end.
            io::copy(&mut reader, &mut io::sink()).map_err(damaged)?;
            Ok(tensor)
        });
        tensor.map_err(|error| error.context(format_args!("array {name:?}")))
    }
}

type Array<'a> = NpyFile<&'a mut dyn Read>;

fn decode(array: Array<'_>, stored_bytes: u64, dtype: DType) -> Result<Tensor> {
    // An array in Fortran order is its transpose in C order.
    let mut axes: Vec<usize> = (0..array.shape().len()).collect();
    if array.order() == Order::Fortran {
        axes.reverse();
    }
    let dims: Vec<usize> = axes.iter().map(|&axis| array.shape()[axis] as usize).collect();
    let desc = TensorDesc::new(dtype, &dims)?;
    let mismatch = invalid(format_args!("it holds {}, but the model expects {dtype}", array.dtype().descr()));
    let npyz::DType::Plain(stored) = array.dtype() else { return Err(mismatch) };
    if (desc.len() as u64).saturating_mul(stored.size_field()) > stored_bytes {
        return Err(damaged(format_args!("{stored_bytes} bytes cannot hold the shape {:?}", array.shape())));
    }
    let is_integer = !dtype.is_float() && dtype != DType::Bool;
    let tensor = match (stored.type_char(), stored.size_field()) {
        (TypeChar::Float, 4) if dtype == DType::F32 => copied(array, desc, Ok::<f32, _>),
        (TypeChar::Float, 2) if dtype.is_float() => converted::<f16>(array, desc),
        (TypeChar::Float, 4) if dtype.is_float() => converted::<f32>(array, desc),
        (TypeChar::Float, 8) if dtype.is_float() => converted::<f64>(array, desc),
        (TypeChar::Bool, _) if dtype == DType::Bool => converted::<bool>(array, desc),
        (TypeChar::Int, 1) if is_integer => integers::<i8>(array, desc),
        (TypeChar::Int, 2) if is_integer => integers::<i16>(array, desc),
        (TypeChar::Int, 4) if is_integer => integers::<i32>(array, desc),
        (TypeChar::Int, 8) if is_integer => integers::<i64>(array, desc),
        (TypeChar::Uint, 1) if is_integer => integers::<u8>(array, desc),
        (TypeChar::Uint, 2) if is_integer => integers::<u16>(array, desc),
        (TypeChar::Uint, 4) if is_integer => integers::<u32>(array, desc),
        (TypeChar::Uint, 8) if is_integer => integers::<u64>(array, desc),
        _ => Err(mismatch),
    }?;
    tensor.viewed_as(desc.permuted(&axes)?)?.to_row_major()
}

fn damaged(cause: impl std::fmt::Display) -> qfuse::Error {
    invalid(format_args!("its data is cut off or damaged ({cause})"))
}

/// Reads the elements straight into the tensor, so that no second copy of them is held.
fn copied<T: Deserialize, E: Element>(
    array: Array<'_>,
    desc: TensorDesc,
    convert: impl Fn(T) -> Result<E>,
) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(desc)?;
    let slots: &mut [E] = bytemuck::cast_slice_mut(tensor.bytes_mut());
    for (slot, element) in slots.iter_mut().zip(array.data::<T>().map_err(invalid)?) {
        *slot = convert(element.map_err(damaged)?)?;
    }
    Ok(tensor)
}

/// As [`copied`], rounding each element to the tensor's type.
fn converted<T: Deserialize + Into<f64>>(array: Array<'_>, desc: TensorDesc) -> Result<Tensor> {
    let (elements, mut failure) = (array.data::<T>().map_err(invalid)?, None);
    let values = elements.map_while(|element| element.map_err(|cause| failure = Some(cause)).ok());
    let tensor = Tensor::from_values(desc, values.map(T::into));
    failure.map_or(tensor, |cause| Err(damaged(cause)))
}

fn integers<T: Deserialize + Into<i128>>(array: Array<'_>, desc: TensorDesc) -> Result<Tensor> {
    fn fitted<E: Element + TryFrom<i128>>(value: impl Into<i128>) -> Result<E> {
        let value = value.into();
        E::try_from(value)
            .map_err(|_| invalid(format_args!("{value} does not fit in the model's {}", E::DTYPE)))
    }
    match desc.dtype() {
        DType::S8 => copied::<T, i8>(array, desc, fitted),
        DType::U8 => copied::<T, u8>(array, desc, fitted),
        DType::S32 => copied::<T, i32>(array, desc, fitted),
        _ => copied::<T, i64>(array, desc, fitted),
    }
}

/// Refuses an output's name that NumPy could not read back.
pub fn check_name(name: &str) -> Result<()> {
    let fault = match name.len() {
        length if length > MAX_NAME_BYTES => {
            format!("has {length} bytes; the limit in an .npz file is {MAX_NAME_BYTES}")
        }
        _ if name.contains('\0') => "has a NUL character, which ends a name in an .npz file".into(),
        _ => return Ok(()),
    };
    Err(invalid(format_args!("the name of the output {:?} {fault}", format!("{name:.40}"))))
}

/// Streams row-major arrays into `file`. Their names have passed [`check_name`].
pub fn save(file: &File, is_seekable: bool, arrays: &BTreeMap<&str, Tensor>) -> io::Result<()> {
    fn fill(archive: ZipWriter<impl Write + Seek>, arrays: &BTreeMap<&str, Tensor>) -> io::Result<()> {
        // After a failure, its destructor would try to finish the archive, and print a complaint of its own.
        let mut archive = ManuallyDrop::new(archive);
        // NumPy, too, stores its arrays uncompressed and with 64-bit sizes.
        let options =
            SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        for (name, tensor) in arrays {
            archive.start_file(format!("{name}.npy"), options)?;
            encode(tensor, &mut *archive)?;
        }
        ManuallyDrop::into_inner(archive).finish()?.flush()
    }
    let file = BufWriter::with_capacity(BUFFER_BYTES, file);
    if is_seekable { fill(ZipWriter::new(file), arrays) } else { fill(ZipWriter::new_stream(file), arrays) }
}

fn encode(tensor: &Tensor, to: impl Write) -> io::Result<()> {
    fn write<T: AutoSerialize>(
        tensor: &Tensor,
        elements: impl Iterator<Item = T>,
        to: impl Write,
    ) -> io::Result<()> {
        let shape: Vec<u64> = tensor.dims().iter().map(|&dim| dim as u64).collect();
        let options = npyz::WriteOptions::new().default_dtype().shape(&shape);
        let mut writer = options.writer(BufWriter::with_capacity(BUFFER_BYTES, to)).begin_nd()?;
        writer.extend(elements)?;
        writer.finish()
    }
    fn unchanged<T: AutoSerialize + Element>(tensor: &Tensor, to: impl Write) -> io::Result<()> {
        write(tensor, bytemuck::cast_slice::<_, T>(tensor.bytes()).iter().copied(), to)
    }
    match tensor.dtype() {
        DType::S8 => unchanged::<i8>(tensor, to),
        DType::U8 => unchanged::<u8>(tensor, to),
        DType::S32 => unchanged::<i32>(tensor, to),
        DType::S64 => unchanged::<i64>(tensor, to),
        DType::F16 => unchanged::<f16>(tensor, to),
        DType::F32 => unchanged::<f32>(tensor, to),
        DType::Bool => write(tensor, tensor.values().map(|value| value != 0.0), to),
        // NumPy has no bf16, and f32 holds each of its values.
        _ => write(tensor, tensor.values().map(|value| value as f32), to),
    }
}
