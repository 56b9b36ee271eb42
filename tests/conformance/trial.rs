//! One problem on one device: the data, the hostile memory that it runs in, and what must hold afterwards.

use std::error::Error;

use fastrand::Rng;
use qfuse::op::Op;
use qfuse::{Buffer, DType, Device, Prepared, Problem, Stream, Tensor, TensorDesc};

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// The bytes before and after each tensor, where a stray write is noticed.
const MARGIN: usize = 256;

/// What an elementwise problem's floats are mixed with.
const EDGE_VALUES: [f64; 12] =
    [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 2.5, -3.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

pub struct Trial {
    pub problem: Problem,
    pub inputs: Vec<Tensor>,
    /// What the destination holds, if the problem reads it.
    pub before: Option<Tensor>,
}

impl Trial {
    pub fn random(text: &str) -> Outcome<Self> {
        let (problem, mut rng): (Problem, _) = (text.parse()?, Rng::with_seed(2));
        let mut inputs = problem.random_inputs(1)?;
        // Scales must stay finite.
        if matches!(problem.op(), Op::Pointwise { .. }) && !text.contains("scale.data=input") {
            for input in inputs.iter_mut().filter(|input| input.dtype().is_float()) {
                let mixed = input
                    .values()
                    .map(|x| if rng.u8(..4) == 0 { rng.choice(EDGE_VALUES).unwrap() } else { x });
                *input = Tensor::from_values(*input.desc(), mixed)?;
            }
        }
        let dst = problem.dst().desc;
        let (lowest, span) = match dst.dtype() {
            DType::S8 => (-128.0, 255.0),
            DType::U8 => (0.0, 255.0),
            _ => (-4.0, 8.0),
        };
        let values = std::iter::repeat_with(|| lowest + span * rng.f64());
        let before = problem.reads_destination().then(|| Tensor::from_values(dst, values)).transpose()?;
        Ok(Self { problem, inputs, before })
    }

    /// Runs twice, in memory that is poisoned differently each time, and gives the result if the runs agree.
    pub fn run(&self, device: &Device, prepared: &Prepared) -> Outcome<Tensor> {
        let stream = device.stream()?;
        let first = self.run_once(device, &stream, prepared, 0xff)?;
        if first != self.run_once(device, &stream, prepared, 0x5b)? {
            // Which elements are wrong says more, if any are.
            self.check(&first)?;
            return Err("two runs differ".into());
        }
        Ok(first)
    }

    pub fn check(&self, result: &Tensor) -> Outcome {
        Ok(self.problem.check(&self.inputs, self.before.as_ref(), result)??)
    }

    fn run_once(&self, device: &Device, stream: &Stream, prepared: &Prepared, poison: u8) -> Outcome<Tensor> {
        let place = |desc, contents: Option<&Tensor>| Placed::new(device, stream, desc, contents, poison);
        let inputs =
            self.problem.inputs().iter().zip(&self.inputs).map(|(&desc, input)| place(desc, Some(input)));
        let inputs = inputs.collect::<Outcome<Vec<_>>>()?;
        let mut dst = place(self.problem.dst().desc, self.before.as_ref())?;
        let mut workspace =
            place(TensorDesc::new(DType::U8, &[prepared.workspace_bytes()])?.aligned_to(1), None)?;

        let views = inputs.iter().map(|input| input.memory.view().part(input.start, input.desc));
        prepared.run(
            stream,
            &views.collect::<Result<Vec<_>, _>>()?,
            dst.memory.view_mut().part(dst.start, dst.desc)?,
            workspace.memory.view_mut().part(workspace.start, workspace.desc)?,
        )?;
        stream.wait()?;
        workspace.download(stream, "workspace")?;
        Ok(dst.download(stream, "destination")?.to_row_major()?)
    }
}

/// A tensor in the middle of a poisoned buffer, no more aligned than its description promises.
struct Placed {
    memory: Buffer,
    /// What the buffer was given.
    initial: Tensor,
    start: usize,
    desc: TensorDesc,
}

impl Placed {
    fn new(
        device: &Device,
        stream: &Stream,
        desc: TensorDesc,
        contents: Option<&Tensor>,
        poison: u8,
    ) -> Outcome<Self> {
        let start = MARGIN + desc.alignment();
        let mut bytes = vec![poison; start + desc.span_bytes() + MARGIN];
        if let Some(contents) = contents {
            bytes[start..start + desc.span_bytes()].copy_from_slice(contents.to_layout(desc)?.bytes());
        }
        let initial = Tensor::new(&[bytes.len()], &bytes)?;
        let mut memory = device.zeros(*initial.desc())?;
        stream.upload(&initial, memory.view_mut())?;
        Ok(Self { memory, initial, start, desc })
    }

    /// The tensor, if nothing around or between its elements has changed.
    fn download(&self, stream: &Stream, name: &str) -> Outcome<Tensor> {
        let (whole, end) = (stream.download(self.memory.view())?, self.start + self.desc.span_bytes());
        let (now, initial, size) = (whole.bytes(), self.initial.bytes(), self.desc.dtype().size());
        if now[..self.start] != initial[..self.start] || now[end..] != initial[end..] {
            return Err(format!("it wrote outside the {name}").into());
        }
        if self.desc.span_bytes() > self.desc.len() * size {
            let slots = TensorDesc::strided(DType::U8, self.desc.dims(), self.desc.strides())?;
            let is_element = Tensor::from_values(slots, std::iter::repeat(1.0))?;
            let pairs = now[self.start..].chunks(size).zip(initial[self.start..].chunks(size));
            if let Some(slot) =
                pairs.zip(is_element.bytes()).position(|((now, was), &is)| is == 0 && now != was)
            {
                return Err(format!("it wrote into a gap of the {name}, at offset {slot}").into());
            }
        }
        Ok(Tensor::from_bytes(self.desc, &now[self.start..end])?)
    }
}
