//! The reference as a device.

use std::ptr;

use super::{IntervalTensor, appended, intervals};
use crate::backend::host::{HostMemory, HostQueue};
use crate::backend::{Allocation, Backend, Bindings, Bounds, Config, Kernel, Location, Queue};
use crate::error::{Result, ensure, error};
use crate::op::{Problem, Sequence};
use crate::tensor::{Tensor, TensorDesc};

const TEMPLATE: &str = "reference";

pub(in crate::backend) struct Reference;

impl Backend for Reference {
    fn description(&self) -> String {
        "plain loops on the processor".into()
    }

    fn location(&self) -> Location {
        Location::Host
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(HostMemory::zeroed(bytes)?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(HostQueue))
    }

    fn configurations(&self, _: &Sequence, bounds: &Bounds) -> Result<Vec<Config>> {
        match bounds.allows_template(TEMPLATE) {
            true => Ok(vec![Config::plain(TEMPLATE)]),
            false => Err(error!(Unsupported, "the reference's only template is {TEMPLATE:?}")),
        }
    }

    fn prepare(&self, sequence: &Sequence, config: &Config) -> Result<Box<dyn Kernel>> {
        ensure!(config.template() == TEMPLATE, "{config} is not a configuration of the reference");
        Ok(Box::new(Evaluation(sequence.last().clone())))
    }
}

/// A kernel that evaluates its problem on the reference. Unlike a real kernel, it allocates as it runs.
pub(super) struct Evaluation(pub Problem);

impl Kernel for Evaluation {
    fn implementation(&self) -> String {
        TEMPLATE.into()
    }

    unsafe fn launch(&self, _: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        let (problem, dst) = (&self.0, &self.0.dst().desc);
        let inputs = problem.inputs().iter().zip((0..).map(|position| bindings.input(position).address()));
        // SAFETY: the caller vouches for each address.
        let inputs =
            inputs.map(|(desc, address)| Ok(IntervalTensor::exact(&unsafe { read(desc, address)? })));
        // SAFETY: as above.
        let before =
            problem.reads_destination().then(|| unsafe { read(dst, bindings.dst.address()) }).transpose()?;
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        for (position, held) in appended(problem, &inputs)? {
            let (held, cache) = (held.center(), bindings.input(position).address() as *mut u8);
            // SAFETY: a problem that appends may write its cache, which is row-major as `held` is.
            unsafe { copy(held.desc(), held.bytes().as_ptr(), held.desc(), cache) };
        }
        let result = intervals(problem, &inputs, before.as_ref())?;
        let result = result.center();
        // SAFETY: as above, and the result is a new tensor of the destination's shape.
        unsafe { copy(result.desc(), result.bytes().as_ptr(), dst, bindings.dst.address() as *mut u8) };
        Ok(())
    }
}

/// # Safety
/// `address` is that of a tensor laid out as `desc`.
unsafe fn read(desc: &TensorDesc, address: usize) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(*desc)?;
    // SAFETY: the caller vouches for one side, and the other is new.
    unsafe { copy(desc, address as *const u8, desc, tensor.bytes_mut().as_mut_ptr()) };
    Ok(tensor)
}

/// Copies element by element, since the gaps of a strided view may belong to someone else.
///
/// # Safety
/// The pointers are to separate tensors of one type and shape, each laid out as the description before it.
unsafe fn copy(from_desc: &TensorDesc, from: *const u8, to_desc: &TensorDesc, to: *mut u8) {
    let size = from_desc.dtype().size();
    for (read, write) in from_desc.offsets().zip(to_desc.offsets()) {
        // SAFETY: both offsets are those of elements.
        unsafe { ptr::copy_nonoverlapping(from.add(read * size), to.add(write * size), size) };
    }
}
