//! NumPy's `.npz` files: named arrays in a zip archive.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufReader, Cursor, Read, Seek, Write};
use std::path::Path;

use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriterBuilder};
use qfuse::{DType, Element, Result, Tensor, TensorDesc, f16};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::invalid;

/// An archive whose arrays are read on demand, so that those which nobody asks for may hold anything.
pub struct Npz<R> {
    archive: ZipArchive<R>,
}

impl Npz<BufReader<File>> {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(BufReader::new(File::open(path).map_err(invalid)?))
    }
}

impl<R: Read + Seek> Npz<R> {
    pub fn new(reader: R) -> Result<Self> {
        let refusal = |cause| invalid(format_args!("it is cut off, or not an .npz file ({cause})"));
        Ok(Self { archive: ZipArchive::new(reader).map_err(refusal)? })
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.archive.file_names().filter_map(|name| name.strip_suffix(".npy")).map(Into::into).collect()
    }

    /// An array as `dtype`. Floats convert among each other, and so do integers whose values fit.
    pub fn tensor(&mut self, name: &str, dtype: DType) -> Result<Tensor> {
        let entry = self.archive.by_name(&format!("{name}.npy")).map_err(invalid);
        let tensor =
            entry.and_then(|entry| decode(Array::new(&mut BufReader::new(entry)).map_err(invalid)?, dtype));
        tensor.map_err(|error| error.context(format_args!("array {name:?}")))
    }
}

type Array<'a> = NpyFile<&'a mut dyn Read>;

fn decode(array: Array<'_>, dtype: DType) -> Result<Tensor> {
    // An array in Fortran order is its transpose in C order.
    let mut axes: Vec<usize> = (0..array.shape().len()).collect();
    if array.order() == Order::Fortran {
        axes.reverse();
    }
    let dims: Vec<usize> = axes.iter().map(|&axis| array.shape()[axis] as usize).collect();
    let desc = TensorDesc::new(dtype, &dims)?;
    let mismatch = invalid(format_args!("it holds {}, but the model expects {dtype}", array.dtype().descr()));
    let npyz::DType::Plain(stored) = array.dtype() else { return Err(mismatch) };
    let is_integer = !dtype.is_float() && dtype != DType::Bool;
    let tensor = match (stored.type_char(), stored.size_field()) {
        (TypeChar::Float, 4) if dtype == DType::F32 => Tensor::new(&dims, &elements::<f32>(array)?),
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

/// Memory grows with the elements that are really there, whatever the header declares.
fn elements<T: Deserialize>(array: Array<'_>) -> Result<Vec<T>> {
    let (header, reader) = (array.header().clone(), array.into_inner());
    let mut read = || {
        let elements = NpyFile::with_header(header.clone(), &mut *reader).into_vec()?;
        // The archive compares its checksum when an entry has been read to the end.
        io::copy(reader, &mut io::sink())?;
        io::Result::Ok(elements)
    };
    read().map_err(|cause| invalid(format_args!("its data is cut off or damaged ({cause})")))
}

fn converted<T: Deserialize + Into<f64>>(array: Array<'_>, desc: TensorDesc) -> Result<Tensor> {
    Tensor::from_values(desc, elements::<T>(array)?.into_iter().map(T::into))
}

fn integers<T: Deserialize + Into<i128>>(array: Array<'_>, desc: TensorDesc) -> Result<Tensor> {
    fn fitted<E: Element + TryFrom<i128>>(
        dims: &[usize],
        values: impl Iterator<Item = i128>,
    ) -> Result<Tensor> {
        let misfit = |value| invalid(format_args!("{value} does not fit in the model's {}", E::DTYPE));
        let elements = values.map(|value| E::try_from(value).map_err(|_| misfit(value)));
        Tensor::new(dims, &elements.collect::<Result<Vec<E>>>()?)
    }
    let values = elements::<T>(array)?.into_iter().map(T::into);
    match desc.dtype() {
        DType::S8 => fitted::<i8>(desc.dims(), values),
        DType::U8 => fitted::<u8>(desc.dims(), values),
        DType::S32 => fitted::<i32>(desc.dims(), values),
        _ => fitted::<i64>(desc.dims(), values),
    }
}

/// Writes the arrays. A file that is already at `path` is replaced whole, or not at all.
pub fn save(path: &Path, arrays: &BTreeMap<&str, Tensor>) -> Result<()> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    // NumPy, too, stores its arrays uncompressed and with 64-bit sizes.
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in arrays {
        archive.start_file(format!("{name}.npy"), options).map_err(invalid)?;
        encode(tensor, &mut archive)?;
    }
    replace(path, archive.finish().map_err(invalid)?.get_ref()).map_err(invalid)
}

fn encode(tensor: &Tensor, to: impl Write) -> Result<()> {
    fn write<T: AutoSerialize>(dims: &[usize], elements: Vec<T>, to: impl Write) -> io::Result<()> {
        let shape: Vec<u64> = dims.iter().map(|&dim| dim as u64).collect();
        let options = npyz::WriteOptions::new().default_dtype().shape(&shape);
        let mut writer = options.writer(io::BufWriter::new(to)).begin_nd()?;
        writer.extend(elements)?;
        writer.finish()
    }
    let dims = tensor.dims();
    let written = match tensor.dtype() {
        DType::S8 => write(dims, tensor.to_vec::<i8>()?, to),
        DType::U8 => write(dims, tensor.to_vec::<u8>()?, to),
        DType::S32 => write(dims, tensor.to_vec::<i32>()?, to),
        DType::S64 => write(dims, tensor.to_vec::<i64>()?, to),
        DType::F16 => write(dims, tensor.to_vec::<f16>()?, to),
        DType::F32 => write(dims, tensor.to_vec::<f32>()?, to),
        DType::Bool => write(dims, tensor.values().map(|value| value != 0.0).collect(), to),
        // NumPy has no bf16, and f32 holds each of its values.
        _ => write(dims, tensor.values().map(|value| value as f32).collect(), to),
    };
    written.map_err(invalid)
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        // A rename would put a file in the place of a pipe or a device.
        return fs::write(path, bytes);
    }
    let path = if existing.is_some() { fs::canonicalize(path)? } else { std::path::absolute(path)? };
    let folder = path.parent().unwrap_or(&path);
    // Made as any new file is, so that it has the usual permissions rather than a temporary file's.
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    if let Some(existing) = existing {
        file.as_file().set_permissions(existing.permissions())?;
    }
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}
