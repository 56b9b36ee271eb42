//! What `verify`, `bench` and `tune` work on: models, problems, and files of problems.

use std::path::{Path, PathBuf};

use qfuse::{Device, Error, Problem, Result, files, tune};
use serde_json::json;

use super::args::{Common, Setup, Workloads};
use super::console::{Status, fail, invalid, print};
use super::model::Model;

pub enum Workload<'a> {
    Model(Box<Model>),
    /// A problem, with the text that it was parsed from.
    Problem(&'a str, Box<Problem>),
}

impl Workload<'_> {
    pub fn to_tune(&self) -> tune::Workload<'_> {
        match self {
            Self::Model(model) => model.workload(),
            Self::Problem(_, problem) => tune::Workload::Problem(problem),
        }
    }
}

/// Gives each workload to `work`, with its device.
pub fn for_each(
    common: &Common,
    workloads: &Workloads,
    work: impl Fn(&Device, Workload<'_>) -> Result<Status>,
) -> Result<Status> {
    let texts = texts(workloads)?;
    // A single input is read before the device is opened, so that its errors come first.
    let opened = (texts.len() > 1).then(|| common.open_device()).transpose()?;
    each(common, &texts, |text| {
        let workload = read(text, workloads, None)?;
        let device = opened.clone().map_or_else(|| common.open_device(), Ok)?;
        work(&common.place(&device, workload.to_tune(), &workloads.setup)?.0, workload)
    })
}

/// The arguments, with each `@FILE` replaced by its lines.
pub fn texts(workloads: &Workloads) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for argument in &workloads.arguments {
        match argument.strip_prefix('@') {
            Some(path) => texts.extend(lines(path).map_err(|error| error.context(path))?),
            None => texts.push(argument.clone()),
        }
    }
    Ok(texts)
}

/// The files that were read to get `workload`.
pub fn files(workloads: &Workloads, workload: &Workload<'_>) -> Vec<PathBuf> {
    let lists =
        workloads.arguments.iter().filter_map(|argument| argument.strip_prefix('@')).map(PathBuf::from);
    match workload {
        Workload::Model(model) => lists.chain(model.files().iter().cloned()).collect(),
        Workload::Problem(..) => lists.chain(workloads.setup.files()).collect(),
    }
}

/// Calls `work` on each text. If one of several fails, the failure is reported and the rest still run.
pub fn each(
    common: &Common,
    texts: &[String],
    mut work: impl FnMut(&str) -> Result<Status>,
) -> Result<Status> {
    if let [text] = texts {
        return work(text);
    }
    let mut worst = Status::Success;
    for text in texts {
        let outcome = work(text);
        if let (Err(error), true) = (&outcome, common.json) {
            print(
                json!({if is_model(text) { "model" } else { "problem" }: text, "error": error.to_string()}),
            )?;
        }
        let named = |error: Error| if error.to_string().contains(text) { error } else { error.context(text) };
        worst = worst.max(outcome.unwrap_or_else(|error| fail(&named(error))));
    }
    Ok(worst)
}

fn lines(path: &str) -> Result<Vec<String>> {
    let text = files::read_text(Path::new(path)).map_err(invalid)?;
    let uncommented = text.split(['\n', '\r']).filter_map(|line| line.split('#').next());
    let lines: Vec<_> = uncommented.map(str::trim).filter(|line| !line.is_empty()).map(Into::into).collect();
    if lines.is_empty() { Err(invalid("it lists no problem")) } else { Ok(lines) }
}

/// Text that looks like a path counts as a model even if no such file exists, so that the error names the missing file.
fn is_model(text: &str) -> bool {
    let looks_like_a_path = !text.contains(' ') && text.contains(['/', '.']);
    looks_like_a_path || text.ends_with(".onnx") || Path::new(text).exists()
}

pub fn read<'a>(text: &'a str, workloads: &Workloads, batch: Option<usize>) -> Result<Workload<'a>> {
    let Workloads { all_configs, setup, .. } = workloads;
    if is_model(text) {
        if *all_configs {
            return Err(invalid("--all-configs takes a problem, not a model").context(text));
        }
        return Ok(Workload::Model(Box::new(Model::at_batch(Path::new(text), setup, batch)?)));
    }
    let Setup { inputs, dims, float, decode, .. } = setup;
    let for_models = [
        ("--inputs", inputs.is_some()),
        ("--dim", !dims.is_empty()),
        ("--float", float.is_some()),
        ("--decode", decode.is_some()),
    ];
    if let Some((option, _)) = for_models.into_iter().find(|&(_, is_given)| is_given) {
        return Err(invalid(format_args!("{option} takes a model, and {text:?} is a problem")));
    }
    let problem: Problem = text.parse()?;
    let problem = batch.map(|size| at_batch(&problem, size)).unwrap_or(Ok(problem))?;
    Ok(Workload::Problem(text, Box::new(problem)))
}

/// Sets `mb`, or else the first axis of each shape, but not of weights that the whole batch shares.
fn at_batch(problem: &Problem, size: usize) -> Result<Problem> {
    let mut words: Vec<_> = problem.to_string().split(' ').map(String::from).collect();
    let shapes: Vec<_> = problem.op().operands().iter().map(|operand| operand.dims()).collect();
    let is_batched = |src: &[usize], weights: &[usize]| {
        src.len() > 2 && weights.len() == src.len() && weights[0] == src[0]
    };
    let shares_weights = words[0] == "linear" && !is_batched(shapes[0], shapes[1]);
    let resized = |(position, shape): (usize, &str)| {
        let (before, rest) = shape.split_at(shape.find("mb").map_or(0, |at| at + 2));
        let after = rest.trim_start_matches(|symbol: char| symbol.is_ascii_digit());
        if position > 0 && shares_weights { shape.into() } else { format!("{before}{size}{after}") }
    };
    words[1] = words[1].split(':').enumerate().map(resized).collect::<Vec<String>>().join(":");
    words.join(" ").parse().map_err(|error: Error| error.context(format_args!("--batch {size}")))
}
