//! A decoder's keys and values on the device, and the runs that extend them.

use std::collections::hash_map::{Entry, HashMap};
use std::fmt;
use std::sync::Arc;

use super::cache::Cache;
use super::decoder::{Decoder, InPlace};
use super::handle::Session;
use super::request::{self, Request};
use crate::backend::{Buffer, Device, Prepared, Staging, Stream, ViewMut};
use crate::error::{ErrorKind, Result, ensure};
use crate::onnx::{CachePort, Input, LENGTH_AXIS_FROM_END};
use crate::op::{Op, Problem};
use crate::plan::{Executable, Replay};
use crate::tensor::{DType, Tensor, TensorDesc};

/// The keys and values of the tokens that a decoder has seen, which stay on the device.
///
/// [`Session::kv_cache`] makes one, and [`Session::run_cached`] extends it. Each conversation needs its own.
pub struct KvCache {
    /// It holds the addresses of everything below, so it is dropped first.
    step: Option<TokenStep>,
    /// One for each of the model's past inputs, with room for the capacity.
    buffers: Vec<Buffer>,
    /// As many again, for the runs that write the whole present. It is empty while tokens are appended in place.
    spares: Vec<Buffer>,
    /// Whether each head's rows start a capacity apart, as appending in place needs, rather than follow each other.
    is_spread: bool,
    /// Whether the model has turned out not to append in place at this capacity.
    copies_each_token: bool,
    len: usize,
    capacity: usize,
    staging: Staging,
    stream: Stream,
    /// The session that made it.
    owner: Arc<Decoder>,
}

/// The plan for one token, with the memory that it runs in. Since no address changes, it replays as one recording.
struct TokenStep {
    replay: Replay,
    request: Request,
    executable: Arc<Executable>,
    inputs: Vec<Buffer>,
    outputs: Vec<Buffer>,
    workspace: Buffer,
}

impl Session {
    /// An empty cache for `batch` sequences of up to `capacity` tokens each.
    ///
    /// The model's cache is each input `past_key_values.X` or `past_X` that has an output `present.X` or `present_X`.
    pub fn kv_cache(&self, batch: usize, capacity: usize) -> Result<KvCache> {
        ensure!(batch > 0 && capacity > 0, "a cache needs room for at least one token of one sequence");
        let (owner, device) = (Arc::clone(self.decoder()?), self.device());
        let allocate = |port: &CachePort| device.zeros(port.desc(batch, capacity)?);
        let (buffers, stream) = (owner.ports.iter().map(allocate).collect::<Result<_>>()?, device.stream()?);
        let (step, spares, staging) = (None, Vec::new(), Staging::new(&stream)?);
        Ok(KvCache {
            step,
            buffers,
            spares,
            is_spread: false,
            copies_each_token: false,
            len: 0,
            capacity,
            staging,
            stream,
            owner,
        })
    }

    /// The names of the outputs that [`run_cached`](Self::run_cached) gives, in order.
    pub fn cached_outputs(&self) -> Result<Vec<&str>> {
        let (decoder, names) = (self.decoder()?, self.outputs().iter().enumerate());
        Ok(names.filter(|&(position, _)| !decoder.keeps(position)).map(|(_, name)| name.as_str()).collect())
    }

    /// As [`run`](Self::run), with the past taken from `cache` and the present left there. `inputs` are the model's other
    /// inputs, and the result is its other outputs, in order.
    ///
    /// After an error, such as that of a full cache, the cache holds what it held before.
    pub fn run_cached(&self, cache: &mut KvCache, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        let decoder = Arc::clone(&cache.owner);
        ensure!(
            self.decoder().is_ok_and(|own| Arc::ptr_eq(own, &decoder)),
            "the cache belongs to another session"
        );
        let inputs = Vec::from_iter(request::in_order(&decoder.inputs, inputs)?.into_iter().copied());
        if let Some(in_place) = &decoder.in_place
            && !cache.copies_each_token
            && let Some(outputs) = cache.append_token(in_place, &inputs)?
        {
            return Ok(outputs);
        }
        cache.run_as_written(self, &inputs)
    }
}

impl KvCache {
    /// The tokens that it holds for each sequence, padding included.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no token.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most tokens that it can hold for each sequence.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Forgets every token, and keeps the memory and the recorded step.
    pub fn clear(&mut self) {
        self.len = 0;
    }

    fn check_room(&self, tokens: usize) -> Result<()> {
        let Self { len, capacity, .. } = *self;
        ensure!(
            tokens <= capacity - len,
            "the cache is full: it holds {len} of {capacity} tokens, and {tokens} more were given"
        );
        Ok(())
    }

    /// Runs one token, and appends it in place. It gives `None`, and does nothing, unless that is possible.
    fn append_token(&mut self, in_place: &InPlace, given: &[&Tensor]) -> Result<Option<Vec<Tensor>>> {
        let (decoder, plans, masks) = (Arc::clone(&self.owner), &in_place.plans, &in_place.inputs.masks);
        let named = || decoder.inputs.iter().zip(given);
        let mut of_tokens =
            named().filter(|(input, tensor)| !masks.contains(&input.name) && tensor.dims().len() > 1);
        if of_tokens.any(|(_, tensor)| tensor.dims()[1] != 1) {
            return Ok(None);
        }
        self.check_room(1)?;
        let prepare = |(input, tensor): (&Input, &&Tensor)| match masks.contains(&input.name) {
            true => self.padded_mask(input, tensor),
            false => tensor.to_row_major(),
        };
        let mut inputs = named().map(prepare).collect::<Result<Vec<_>>>()?;
        let mask = named().find(|(input, _)| masks.contains(&input.name)).map(|(_, &mask)| mask);
        let Some(added) = self.added_inputs(in_place, given, mask) else { return Ok(None) };
        inputs.extend(added);
        let request = self.token_request(in_place, &inputs)?;
        let recorded = self.step.take().filter(|step| step.request == request);
        let mut step = match recorded.map_or_else(|| self.plan_step(plans, request, &inputs), Ok) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.copies_each_token = true;
                return Ok(None);
            }
            step => step?,
        };
        let outputs =
            self.arrange(&plans.compiler.device, true).and_then(|()| self.run_step(&mut step, &inputs));
        self.step = Some(step);
        let outputs = outputs?;
        self.len += 1;
        Ok(Some(outputs))
    }

    /// A mask over the cached tokens and one more, with zeros up to the capacity.
    fn padded_mask(&self, Input { name, .. }: &Input, mask: &Tensor) -> Result<Tensor> {
        let (mut dims, total) = (mask.dims().to_vec(), self.len + 1);
        ensure!(
            dims.pop() == Some(total),
            "the input {name:?} is {}, but it must cover the {} cached tokens and the new one",
            mask.desc(),
            self.len
        );
        dims.push(self.capacity);
        let (mut padded, size) = (Tensor::zeros(TensorDesc::new(mask.dtype(), &dims)?)?, mask.dtype().size());
        let rows = padded.bytes_mut().chunks_mut(self.capacity * size);
        rows.zip(mask.to_row_major()?.bytes().chunks(total * size))
            .for_each(|(to, from)| to[..from.len()].copy_from_slice(from));
        Ok(padded)
    }

    /// The inputs that the model for one token takes after the decoder's.
    fn added_inputs(
        &self,
        in_place: &InPlace,
        given: &[&Tensor],
        mask: Option<&Tensor>,
    ) -> Option<Vec<Tensor>> {
        in_place.inputs.added([self.buffers[0].desc().dims()[0], self.len], mask, |name| {
            let pasts = self.buffers.iter().map(|buffer| rows(buffer.desc(), self.len, false).ok());
            let descs = self.owner.interleave(given.iter().map(|input| Some(*input.desc())), pasts);
            let position =
                in_place.plans.compiler.model.inputs().iter().position(|input| input.name == name)?;
            Some(descs[position]?.dims().to_vec())
        })
    }

    fn token_request(&self, in_place: &InPlace, inputs: &[Tensor]) -> Result<Request> {
        let on_host = inputs.iter().map(|input| (input.desc(), Some(input)));
        let all = self.owner.interleave(on_host, self.buffers.iter().map(|buffer| (buffer.desc(), None)));
        let declared = in_place.plans.compiler.model.inputs().iter();
        let descs = declared.zip(&all).map(|(input, (desc, _))| request::checked(input, desc));
        let values =
            all.iter().zip(&in_place.steers).map(|((_, value), &steers)| value.filter(|_| steers).cloned());
        Ok(Request { descs: descs.collect::<Result<_>>()?, values: values.collect() })
    }

    fn plan_step(&self, plans: &Cache, request: Request, inputs: &[Tensor]) -> Result<TokenStep> {
        let (device, executable) = (&plans.compiler.device, Arc::clone(plans.get(&request)?.executable()));
        Ok(TokenStep {
            replay: Replay::default(),
            request,
            inputs: inputs.iter().map(|input| device.zeros(*input.desc())).collect::<Result<_>>()?,
            outputs: executable.outputs.iter().map(|port| device.zeros(port.desc)).collect::<Result<_>>()?,
            workspace: device.zeros(TensorDesc::new(DType::U8, &[executable.workspace_bytes()])?)?,
            executable,
        })
    }

    fn run_step(&mut self, step: &mut TokenStep, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let Self { buffers, staging, stream, owner, .. } = self;
        for (input, buffer) in inputs.iter().zip(&mut step.inputs) {
            staging.write(stream, input.bytes(), buffer.view_mut())?;
        }
        let inputs = owner
            .interleave(step.inputs.iter().map(Buffer::view), buffers.iter_mut().map(Buffer::view_to_append));
        let inputs = Vec::from_iter(step.request.data(inputs));
        let mut outputs = Vec::from_iter(step.outputs.iter_mut().map(Buffer::view_mut));
        step.executable.replay(
            [stream; 2],
            &mut step.replay,
            &inputs,
            &mut outputs,
            step.workspace.view_mut(),
        )?;
        self.download(&step.outputs)
    }

    /// Runs the model as it is written, which reads the whole past and writes the whole present.
    fn run_as_written(&mut self, session: &Session, given: &[&Tensor]) -> Result<Vec<Tensor>> {
        let (decoder, device) = (Arc::clone(&self.owner), session.device());
        let given =
            given.iter().map(|input| device.upload(&input.to_row_major()?)).collect::<Result<Vec<_>>>()?;
        self.arrange(device, false)?;
        self.allocate_spares(device)?;
        let past = |buffer| Buffer::view(buffer).part(0, rows(buffer.desc(), self.len, false)?);
        let pasts = self.buffers.iter().map(past).collect::<Result<Vec<_>>>()?;
        let names = session.inputs().iter().map(|input| input.name.as_str());
        let inputs = Vec::from_iter(names.zip(decoder.interleave(given.iter().map(Buffer::view), pasts)));
        let descs = session.output_descs_on(&self.stream, &inputs)?;

        let first = descs[decoder.ports[0].output];
        let len = first.rank().checked_sub(LENGTH_AXIS_FROM_END).map_or(0, |axis| first.dims()[axis]);
        ensure!(
            len > self.len,
            "the present holds {len} tokens, but {} are cached; does the mask cover them?",
            self.len
        );
        self.check_room(len - self.len)?;
        let others = (0..descs.len()).filter(|&position| !decoder.keeps(position));
        let mut others = others
            .map(|position| Ok((position, device.zeros(descs[position])?)))
            .collect::<Result<Vec<_>>>()?;
        let mut outputs =
            Vec::from_iter(others.iter_mut().map(|(position, buffer)| (*position, buffer.view_mut())));
        for (port, spare) in decoder.ports.iter().zip(&mut self.spares) {
            let desc = rows(spare.desc(), len, false)?;
            outputs.push((port.output, spare.view_mut().part(0, desc)?));
        }
        outputs.sort_by_key(|(position, _)| *position);
        let mut outputs: Vec<ViewMut<'_>> = outputs.into_iter().map(|(_, view)| view).collect();
        session.run_on(&self.stream, &inputs, &mut outputs)?;
        let results = self.download(others.iter().map(|(_, buffer)| buffer))?;
        std::mem::swap(&mut self.buffers, &mut self.spares);
        self.len = len;
        Ok(results)
    }

    /// Waits for a run, which also reports its faults.
    fn download<'a>(&mut self, outputs: impl IntoIterator<Item = &'a Buffer>) -> Result<Vec<Tensor>> {
        let download = |output: &Buffer| {
            let mut tensor = Tensor::zeros(*output.desc())?;
            self.staging.read(&self.stream, output.view(), tensor.bytes_mut()).map(|()| tensor)
        };
        let outputs = outputs.into_iter().map(download).collect::<Result<_>>();
        self.stream.wait().and(outputs)
    }

    fn allocate_spares(&mut self, device: &Device) -> Result<()> {
        if self.spares.is_empty() {
            self.spares =
                self.buffers.iter().map(|buffer| device.zeros(*buffer.desc())).collect::<Result<_>>()?;
        }
        Ok(())
    }

    /// Moves the rows to where the next run expects them. That happens only between a prompt and a single token.
    fn arrange(&mut self, device: &Device, spread: bool) -> Result<()> {
        if self.is_spread != spread && self.len > 0 {
            self.allocate_spares(device)?;
            let mut kernels = HashMap::<TensorDesc, Prepared>::new();
            for (from, to) in self.buffers.iter().zip(&mut self.spares) {
                let (src, dst) =
                    (rows(from.desc(), self.len, !spread)?, rows(from.desc(), self.len, spread)?);
                let copy = match kernels.entry(dst) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(slot) => slot.insert(device.prepare(&Problem::new(
                        Op::Pointwise { src: src.into() },
                        Vec::new(),
                        dst.into(),
                    )?)?),
                };
                copy.run(
                    &self.stream,
                    &[from.view().part(0, src)?],
                    to.view_mut().part(0, dst)?,
                    copy.workspace()?.view_mut(),
                )?;
            }
            self.stream.wait()?;
            std::mem::swap(&mut self.buffers, &mut self.spares);
        }
        self.is_spread = spread;
        if spread {
            self.spares.clear();
        }
        Ok(())
    }
}

/// The first `len` rows of each head of a buffer, either where they are in the `whole` or one after the other.
fn rows(whole: &TensorDesc, len: usize, is_spread: bool) -> Result<TensorDesc> {
    let mut dims = whole.dims().to_vec();
    dims[whole.rank() - LENGTH_AXIS_FROM_END] = len;
    if is_spread {
        TensorDesc::strided(whole.dtype(), &dims, whole.strides())
    } else {
        TensorDesc::new(whole.dtype(), &dims)
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KvCache({} of {} tokens)", self.len, self.capacity)
    }
}
