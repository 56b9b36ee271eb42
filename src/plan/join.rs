//! Groups consecutive tasks into [`Sequence`]s. Whether a group becomes one kernel is for the back end to say.

use super::schedule::{Place, Purpose, Schedule, Task};
use crate::graph::Graph;
use crate::op::{Link, Member, Op, Sequence};

/// Greedily, from the first task on, joins the longest run of tasks that the device `takes`. A result that is read only
/// inside its run gets no memory, unless its range is taken. `longest` bounds the run that starts with a task. A product
/// that starts no run may still take the shuffle after it, or a later step that requantizes its result.
pub(super) fn join(
    mut schedule: Schedule,
    graph: &Graph,
    longest: impl Fn(&Task) -> usize,
    takes: impl Fn(&Task) -> bool,
) -> Schedule {
    let temporaries = schedule.lifetimes.len();
    let tasks = addends_last(ranges_first(std::mem::take(&mut schedule.tasks), temporaries), temporaries);
    let readers = readers(&tasks, temporaries);
    let (mut joined, mut is_taken) = (Vec::new(), vec![false; tasks.len()]);
    for (first, task) in tasks.iter().enumerate() {
        if is_taken[first] {
            continue;
        }
        let free = is_taken[first..].iter().take(longest(task)).take_while(|&&is_taken| !is_taken).count();
        let runs = (first + 2..=first + free).rev().filter_map(|end| {
            let run = as_one(&tasks[first..end], graph, |temporary| readers[temporary].last() >= Some(&end))?;
            Some((run, first..end))
        });
        let own_readers = task.write.temporary().map_or(&[][..], |temporary| &readers[temporary]);
        let later = own_readers.iter().filter(|&&reader| reader > first && !is_taken[reader]);
        let pairs = later.filter_map(|&reader| {
            let pair = match own_readers {
                [_] => with_shuffle(task, &tasks[reader]),
                _ => with_requantization(task, &tasks[reader], graph),
            };
            Some((pair?, reader..reader + 1))
        });
        let found = runs.chain(pairs).find(|(candidate, _)| takes(candidate));
        let (task, members) = found.unwrap_or_else(|| (task.clone(), first..first + 1));
        is_taken[members].fill(true);
        joined.push(task);
    }
    schedule.with_tasks(joined)
}

/// A convolution that stores straight to where `copy`, its only reader, would [shuffle](Sequence::shuffle) its result.
fn with_shuffle(conv: &Task, copy: &Task) -> Option<Task> {
    let (Some((_, Purpose::Reorders(_))), [read]) = (&copy.node, &copy.reads[..]) else { return None };
    let reads_destination = conv.reads.iter().any(|read| read.storage == copy.write.storage);
    (read.offset == conv.write.offset && !reads_destination).then_some(())?;
    let mut task = Task { write: copy.write, ..conv.clone() };
    task.sequence.members.push(Member { problem: copy.problem().clone(), reads: vec![Link::Result(0)] });
    task.sequence.shuffle().is_some().then_some(task)
}

/// A product with a pointwise task that reads nothing but its 8-bit result, and so can run as early as the product.
/// A skip connection that a concat needs with another scale is the usual case.
fn with_requantization(product: &Task, reader: &Task, graph: &Graph) -> Option<Task> {
    let fits = product.problem().op().product().is_some()
        && product.write.desc.dtype().is_int8()
        && matches!(reader.problem().op(), Op::Pointwise { .. })
        && reader.reads == [product.write];
    fits.then(|| as_one(&[product.clone(), reader.clone()], graph, |_| true))?
}

/// For each temporary, the positions of the tasks that read it, in rising order and once for each read.
fn readers(tasks: &[Task], temporaries: usize) -> Vec<Vec<usize>> {
    let mut readers = vec![Vec::new(); temporaries];
    for (position, task) in tasks.iter().enumerate() {
        task.reads.iter().filter_map(Place::temporary).for_each(|index| readers[index].push(position));
    }
    readers
}

/// If a product or a nearest upsampling is read only by the post-ops of a product, moves it to just before that one, so
/// that the two can be joined. ResNet's projection shortcuts and a feature pyramid's top-down path are the usual cases.
fn addends_last(tasks: Vec<Task>, temporaries: usize) -> Vec<Task> {
    let readers = readers(&tasks, temporaries);
    let is_product = |task: &Task| task.problem().op().product().is_some();
    let may_join = |task: &Task| is_product(task) || task.problem().repeats_pixels();
    let only_reader = |task: &Task| match readers[task.write.temporary().filter(|_| may_join(task))?][..] {
        [reader] if is_product(&tasks[reader]) && tasks[reader].reads[0].storage != task.write.storage => {
            Some(reader)
        }
        _ => None,
    };
    // A moved task takes its reader's sort key, and the stable sort keeps it in front of the reader.
    let mut targets: Vec<usize> = (0..tasks.len()).collect();
    for (position, task) in tasks.iter().enumerate().rev() {
        targets[position] = only_reader(task).map_or(position, |reader| targets[reader]);
    }
    sorted(tasks, targets)
}

/// Moves the steps of each dynamic quantization to just after the task that computes their tensor, so that they can be
/// joined with it. Exporters interleave parallel branches, which would keep them apart.
fn ranges_first(tasks: Vec<Task>, temporaries: usize) -> Vec<Task> {
    let (mut targets, mut written_at) = (Vec::new(), vec![None::<usize>; temporaries]);
    for (position, task) in tasks.iter().enumerate() {
        let problem = task.problem();
        let quantizes =
            matches!(problem.op(), Op::DynamicQuant { .. }) || problem.quantized_floats().is_some();
        let last_writer =
            task.reads.iter().try_fold(0, |last, read| Some(written_at[read.temporary()?]?.max(last)));
        let target = last_writer.filter(|_| quantizes).unwrap_or(position);
        if let Some(temporary) = task.write.temporary() {
            written_at[temporary] = written_at[temporary].max(Some(target));
        }
        targets.push(target);
    }
    sorted(tasks, targets)
}

/// The tasks in the order of their `targets`. Those with equal targets keep their order.
fn sorted(tasks: Vec<Task>, targets: Vec<usize>) -> Vec<Task> {
    let mut moved: Vec<_> = targets.into_iter().zip(tasks).collect();
    moved.sort_by_key(|&(target, _)| target);
    moved.into_iter().map(|(_, task)| task).collect()
}

/// Merges the tasks into one. It fails if one is a reorder or reads the parts of a concat as one tensor, if one writes
/// an output before the last does, or if one reads a buffer that another writes as anything but that result.
fn as_one(tasks: &[Task], graph: &Graph, is_read_later: impl Fn(usize) -> bool) -> Option<Task> {
    let (mut members, mut values, mut reads) = (Vec::<Member>::new(), Vec::new(), Vec::<Place>::new());
    for task in tasks {
        let &[value] = task.values() else { return None };
        (task.reads.len() == graph[value].inputs().len()).then_some(())?;
        let is_written_here = |read: &Place| tasks.iter().any(|task| task.write.storage == read.storage);
        let link = |(read, input): (&Place, &_)| match is_written_here(read) {
            true => values.iter().position(|value| value == input).map(Link::Result),
            false => Some(Link::Input(reads.iter().position(|known| known == read).unwrap_or_else(|| {
                reads.push(*read);
                reads.len() - 1
            }))),
        };
        let links = task.reads.iter().zip(graph[value].inputs()).map(link).collect::<Option<_>>()?;
        members.push(Member { problem: task.problem().clone(), reads: links });
        values.push(value);
    }
    let (last, earlier) = tasks.split_last()?;
    let temporaries: Vec<_> = earlier.iter().map(|task| task.write.temporary()).collect::<Option<_>>()?;
    // A tensor's range is known only once all of it is computed, so the tensor must wait in memory for its rounding.
    let is_ranged = |member: usize| {
        let mut ranges = members.iter().filter(|each| matches!(each.problem.op(), Op::DynamicQuant { .. }));
        ranges.any(|range| range.reads == [Link::Result(member)])
    };
    let is_kept = |&member: &usize| is_read_later(temporaries[member]) || is_ranged(member);
    let kept: Vec<_> = (0..earlier.len()).filter(is_kept).collect();
    let kept_places = kept.iter().map(|&member| earlier[member].write).collect();
    let sequence = Sequence { members, inputs: reads.iter().map(|read| read.desc).collect(), kept };
    let name = graph[values[sequence.main_member()]].name().into();
    Some(Task {
        node: Some((name, Purpose::Computes(values))),
        sequence,
        reads,
        kept: kept_places,
        write: last.write,
    })
}

#[cfg(test)]
mod tests {
    use crate::backend::reference::Joining;
    use crate::fuse::Fuser;
    use crate::graph::{Builder, Graph};
    use crate::op::{Binary, Normalization, Window};
    use crate::plan::{Options, Plan, Runner, Step};
    use crate::{DType, Device, Quant, Result, Tensor, TensorDesc, onnx};

    fn runner(graph: &Graph, longest: usize, forgets_kept_results: bool, fuser: Fuser) -> Result<Runner> {
        let device = Device::of_test(Joining { longest, forgets_kept_results });
        Runner::new(Plan::new(&device, graph, &Options { fuser, ..Options::default() })?)
    }

    fn residual_network() -> Result<Graph> {
        onnx::load("assets/digits.onnx", &onnx::Options::default())
    }

    #[test]
    fn joined_steps_compute_what_they_do_apart() -> Result<()> {
        let graph = residual_network()?;
        let mut apart = runner(&graph, 1, false, Fuser::new())?;
        let inputs = apart.plan().random_inputs(0)?;
        for longest in 2..=5 {
            let mut joined = runner(&graph, longest, false, Fuser::new())?;
            assert_eq!(joined.plan().steps()[0].problems().len(), longest);
            assert_eq!(joined.run(&inputs)?, apart.run(&inputs)?);
            let findings = joined.verify(&inputs, &|_, _| {})?;
            assert!(findings.is_empty(), "{findings:#?}");
        }
        Ok(())
    }

    #[test]
    fn a_kept_result_is_verified() -> Result<()> {
        let mut faulty = runner(&residual_network()?, 3, true, Fuser::new())?;
        let findings = faulty.verify(&faulty.plan().random_inputs(0)?, &|_, _| {})?;
        let keeper = faulty.plan().steps().iter().position(|step| !step.task.kept.is_empty());
        assert!(keeper.is_some() && findings[0].step == keeper, "{findings:#?}");
        Ok(())
    }

    #[test]
    fn the_baseline_joins_nothing() -> Result<()> {
        let unfused = runner(&residual_network()?, 3, false, Fuser::unfused())?;
        assert!(unfused.plan().steps().iter().all(|step| step.problems().len() == 1));
        Ok(())
    }

    #[test]
    fn a_shortcut_joins_the_product_that_adds_it() -> Result<()> {
        let mut builder = Builder::new();
        let (x, skip) =
            (builder.input("x", DType::F32, &[3, 4])?, builder.input("skip", DType::F32, &[3, 4])?);
        let mut layer = |name: &str, x, seed| {
            let weights = builder.constant(Tensor::random(TensorDesc::new(DType::F32, &[4, 4])?, seed)?)?;
            builder.name(name).matmul(x, weights, None)
        };
        let (shortcut, first) = (layer("shortcut", skip, 0)?, layer("first", x, 1)?);
        let second = layer("second", first, 2)?;
        let third = layer("third", second, 3)?;
        let sum = builder.binary(Binary::Add, third, shortcut)?;
        builder.output("y", sum)?;
        let mut joined = runner(&builder.finish()?, 2, false, Fuser::new())?;
        assert_eq!(Vec::from_iter(joined.plan().steps().iter().map(Step::node)), ["second", "third"]);
        assert!(joined.plan().steps().iter().all(|step| step.task.kept.is_empty()));
        assert!(joined.verify(&joined.plan().random_inputs(0)?, &|_, _| {})?.is_empty());
        Ok(())
    }

    #[test]
    fn a_dynamic_quantization_follows_its_tensor_past_another_branch() -> Result<()> {
        let mut builder = Builder::new();
        let x = builder.input("x", DType::F32, &[3, 4])?;
        let norms =
            [builder.norm(Normalization::Layer, x, 1e-5)?, builder.norm(Normalization::Rms, x, 1e-5)?];
        for (name, norm) in ["a", "b"].into_iter().zip(norms) {
            let [stored, ..] = builder.quantize_dynamically(norm)?;
            builder.output(name, stored)?;
        }
        let graph = builder.finish()?;
        let mut joined = runner(&graph, 4, false, Fuser::new())?;
        let problems = joined.plan().steps().iter().flat_map(Step::problems);
        let branch = ["norm", "dynamic_quant", "dynamic_quant", "pointwise"];
        assert_eq!(Vec::from_iter(problems.map(|problem| problem.op().name())), [branch; 2].concat());
        let inputs = joined.plan().random_inputs(0)?;
        assert_eq!(joined.run(&inputs)?, Fuser::new().fuse(&graph)?.check(&inputs)?);
        Ok(())
    }

    #[test]
    fn a_product_takes_its_shuffle_or_a_later_requantization() -> Result<()> {
        let mut builder = Builder::new();
        let rounded = |builder: &mut Builder, x, scale| {
            let integers = builder.quantize(x, DType::S8, Quant::new(scale, 3))?;
            builder.dequantize(integers, Quant::new(scale, 3))
        };
        let layer = |builder: &mut Builder, x, [outputs, inputs]: [usize; 2], stride| {
            let weights = Tensor::random(TensorDesc::new(DType::S8, &[outputs, inputs, 1, 1])?, 0)?;
            let (weights, window) = (builder.constant(weights)?, Window { stride, ..Window::new([1, 1]) });
            let weights = builder.dequantize(weights, Quant::new(0.004, 0))?;
            builder.conv(x, weights, None, window, 1)
        };
        let x = builder.input("x", DType::S8, &[2, 3, 4, 6])?;
        let x = builder.dequantize(x, Quant::new(0.02, 0))?;
        let skip = layer(&mut builder, x, [4, 3], [1, 1])?;
        let skip = rounded(&mut builder, skip, 0.02)?;
        // A mock that joins pairs would take this layer with the one before it, if it read that one's result whole.
        let some = builder.slice(skip, 1, 0, 2, 1)?;
        let phases = layer(&mut builder, some, [12, 2], [2, 2])?;
        let y = builder.reshape(phases, &[2, 2, 2, 3, 2, 3])?;
        let y = builder.transpose(y, &[0, 3, 4, 1, 5, 2])?;
        let y = builder.reshape(y, &[2, 3, 4, 6])?;
        let large = rounded(&mut builder, y, 0.03)?;
        let y = builder.concat(&[large, skip], 1)?;
        let y = rounded(&mut builder, y, 0.05)?;
        let y = layer(&mut builder, y, [2, 7], [1, 1])?;
        builder.output("y", y)?;
        let graph = builder.finish()?;

        let mut joined = runner(&graph, 2, false, Fuser::new())?;
        let steps = joined.plan().steps().iter().map(|step| &step.task.sequence);
        let kinds = steps.map(|sequence| [sequence.reader_of_kept().is_some(), sequence.shuffle().is_some()]);
        assert_eq!(Vec::from_iter(kinds), [[true, false], [false, true], [false, false]]);
        let inputs = joined.plan().random_inputs(0)?;
        assert_eq!(joined.run(&inputs)?, runner(&graph, 1, false, Fuser::new())?.run(&inputs)?);
        assert!(joined.verify(&inputs, &|_, _| {})?.is_empty());
        Ok(())
    }
}
