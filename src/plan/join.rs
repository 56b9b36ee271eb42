//! Groups consecutive tasks into [`Sequence`]s. Whether a group becomes one kernel is for the back end to say.

use super::schedule::{Place, Purpose, Schedule, Task};
use crate::graph::Graph;
use crate::op::{Link, Member, Sequence};

/// Greedily, from the first task on, joins the longest run of tasks that the device `takes`. A result that is read only
/// inside its run gets no memory. `longest` bounds the run that starts with a task.
pub(super) fn join(
    mut schedule: Schedule,
    graph: &Graph,
    longest: impl Fn(&Task) -> usize,
    takes: impl Fn(&Task) -> bool,
) -> Schedule {
    let tasks = addends_last(std::mem::take(&mut schedule.tasks), schedule.lifetimes.len());
    let readers = readers(&tasks, schedule.lifetimes.len());
    let (mut joined, mut first) = (Vec::new(), 0);
    while first < tasks.len() {
        let mut ends = (first + 2..=tasks.len().min(first + longest(&tasks[first]))).rev();
        let found = ends.find_map(|end| {
            let task =
                as_one(&tasks[first..end], graph, |temporary| readers[temporary].last() >= Some(&end))?;
            takes(&task).then_some((task, end))
        });
        let (task, end) = found.unwrap_or_else(|| (tasks[first].clone(), first + 1));
        joined.push(task);
        first = end;
    }
    schedule.with_tasks(joined)
}

/// For each temporary, the positions of the tasks that read it, in rising order and once for each read.
fn readers(tasks: &[Task], temporaries: usize) -> Vec<Vec<usize>> {
    let mut readers = vec![Vec::new(); temporaries];
    for (position, task) in tasks.iter().enumerate() {
        task.reads.iter().filter_map(Place::temporary).for_each(|index| readers[index].push(position));
    }
    readers
}

/// If a product's result is read only by the post-ops of another product, moves it to just before that one, so that the
/// two can be joined. ResNet's projection shortcuts are the usual case.
fn addends_last(tasks: Vec<Task>, temporaries: usize) -> Vec<Task> {
    let readers = readers(&tasks, temporaries);
    let is_product = |task: &Task| task.problem().op().product().is_some();
    let only_reader = |task: &Task| match readers[task.write.temporary().filter(|_| is_product(task))?][..] {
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
    let mut moved: Vec<_> = targets.into_iter().zip(tasks).collect();
    moved.sort_by_key(|&(target, _)| target);
    moved.into_iter().map(|(_, task)| task).collect()
}

/// Merges the tasks into one. It fails if one is a reorder or reads the parts of a concat as one tensor, if one writes
/// an output before the last does, or if one reads a buffer that another writes as anything but that result.
fn as_one(tasks: &[Task], graph: &Graph, is_read_later: impl Fn(usize) -> bool) -> Option<Task> {
    let (mut members, mut values, mut reads) = (Vec::new(), Vec::new(), Vec::<Place>::new());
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
    let kept: Vec<_> = (0..earlier.len()).filter(|&member| is_read_later(temporaries[member])).collect();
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
    use crate::op::Binary;
    use crate::plan::{Options, Plan, Runner, Step};
    use crate::{DType, Device, Result, Tensor, TensorDesc, onnx};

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
        let x = builder.input("x", DType::F32, &[3, 4])?;
        let mut layer = |name: &str, x, seed| {
            let weights = builder.constant(Tensor::random(TensorDesc::new(DType::F32, &[4, 4])?, seed)?)?;
            builder.name(name).matmul(x, weights, None)
        };
        let (shortcut, first) = (layer("shortcut", x, 0)?, layer("first", x, 1)?);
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
}
