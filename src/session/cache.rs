//! The bindings of the most recently used shapes, and the thread that gives recurring ones their own kernels.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::{self, JoinHandle};

use super::binding::Binding;
use super::compiler::Compiler;
use super::request::Request;
use crate::error::Result;

/// The run at which a shape counts as recurring.
const RECURRING_RUNS: usize = 3;

pub(super) struct Cache {
    pub compiler: Arc<Compiler>,
    /// The most recently used first.
    bindings: Mutex<VecDeque<Arc<Binding>>>,
    capacity: usize,
    /// It is started for the first recurring shape, and is `None` if the system has no thread to give.
    specializer: OnceLock<Option<Specializer>>,
}

struct Specializer {
    queue: Sender<Weak<Binding>>,
    thread: JoinHandle<()>,
}

impl Cache {
    pub fn new(compiler: Compiler, capacity: usize) -> Self {
        Self {
            compiler: Arc::new(compiler),
            bindings: Mutex::default(),
            capacity,
            specializer: OnceLock::new(),
        }
    }

    pub fn get(&self, request: &Request) -> Result<Arc<Binding>> {
        let find = |bindings: &mut VecDeque<Arc<Binding>>| {
            let found = bindings.remove(bindings.iter().position(|binding| binding.request == *request)?)?;
            bindings.push_front(Arc::clone(&found));
            Some(found)
        };
        if let Some(found) = find(&mut self.bindings()) {
            return Ok(found);
        }
        // Other threads go on meanwhile, and one of them may bind the same shapes first.
        let new = Arc::new(self.compiler.bind(request)?);
        let (binding, evicted) = {
            let mut bindings = self.bindings();
            let binding = find(&mut bindings).unwrap_or_else(|| {
                bindings.push_front(Arc::clone(&new));
                new
            });
            let kept = bindings.len().min(self.capacity);
            (binding, bindings.split_off(kept))
        };
        // Freeing a binding's many small parts takes a tenth as long as making them.
        if !evicted.is_empty() && self.compiler.device.backend.compiles_kernels() {
            rayon::spawn(move || drop(evicted));
        }
        Ok(binding)
    }

    /// Counts a run, and says whether the shape is a recurring one.
    pub fn count_run(&self, binding: &Arc<Binding>) -> bool {
        let runs = binding.runs.fetch_add(1, Relaxed) + 1;
        if runs == RECURRING_RUNS
            && binding.graph.is_some()
            && let Some(specializer) = self.specializer.get_or_init(|| Specializer::start(&self.compiler))
        {
            // If the thread has ended, the general kernels go on serving.
            let _ = specializer.queue.send(Arc::downgrade(binding));
        }
        runs >= RECURRING_RUNS
    }

    /// The most that `size` gives for any shape in use.
    pub fn largest(&self, size: impl Fn(&Binding) -> usize) -> usize {
        self.bindings().iter().map(|binding| size(binding)).max().unwrap_or(0)
    }

    fn bindings(&self) -> MutexGuard<'_, VecDeque<Arc<Binding>>> {
        self.bindings.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Specializer {
    fn start(compiler: &Arc<Compiler>) -> Option<Self> {
        // Requests bind their shapes in rayon's global pool, where they would wait behind the compiler.
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(rayon::current_num_threads().div_ceil(2))
            .build()
            .ok()?;
        let (compiler, (queue, jobs)) = (Arc::clone(compiler), mpsc::channel::<Weak<Binding>>());
        let work = move || {
            for binding in jobs.iter().filter_map(|binding| binding.upgrade()) {
                // Once only this thread holds the binding, it has been evicted. A failure leaves the general kernels.
                let _ = pool.install(|| compiler.specialize(&binding, &|| Arc::strong_count(&binding) > 1));
            }
        };
        Some(Self {
            queue,
            thread: thread::Builder::new().name("qfuse-specializer".into()).spawn(work).ok()?,
        })
    }
}

impl Drop for Cache {
    /// Waits for the kernels that are being compiled, since NVRTC must not be running when the process exits.
    fn drop(&mut self) {
        self.bindings().clear();
        if let Some(Specializer { queue, thread }) = self.specializer.take().flatten() {
            drop(queue);
            let _ = thread.join();
        }
    }
}
