//! Runs the tasks of all simulated processes on one thread, in virtual time.
//!
//! It is the only source of time and chance, and breaks ties by arrival, so a seed fixes a run.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use sateen_model::mix;

use crate::{Event, Tally};

/// Times are in microseconds.
pub(crate) const MS: u64 = 1000;
/// Far more than any job takes. It ends a run that spins while no time passes.
const MAX_POLLS: u64 = 20_000_000;

pub(crate) type TaskId = usize;

struct Task {
    process: Rc<Process>,
    future: Pin<Box<dyn Future<Output = ()>>>,
}

struct Runtime {
    now: u64,
    random: Rng,
    /// By time, and then by arrival.
    due: BinaryHeap<Reverse<(u64, u64, TaskId)>>,
    arrivals: u64,
    tasks: Vec<Option<Task>>,
    current: TaskId,
    processes: u32,
    verdict: Option<Result<(), String>>,
    tally: Tally,
    is_traced: bool,
}

impl Runtime {
    fn new(seed: u64, is_traced: bool) -> Self {
        let (now, due, arrivals, tasks, current, processes, verdict, tally) = Default::default();
        let random = Rng::with_seed(mix(seed));
        Self { now, random, due, arrivals, tasks, current, processes, verdict, tally, is_traced }
    }

    fn wake(&mut self, task: TaskId, at: u64) {
        self.arrivals += 1;
        self.due.push(Reverse((at, self.arrivals, task)));
    }

    /// Takes out the next task that is due, and whose process is not paused.
    fn next(&mut self) -> Option<(TaskId, Task)> {
        loop {
            let Reverse((at, _, id)) = self.due.pop()?;
            let Some(task) = &self.tasks[id] else { continue };
            self.now = at;
            if task.process.wakes_at.get() <= at {
                self.current = id;
                self.tally.fingerprint = mix(self.tally.fingerprint ^ at ^ (id as u64) << 40);
                return Some((id, self.tasks[id].take()?));
            }
            let at = task.process.wakes_at.get() + self.random.u64(..100);
            self.wake(id, at);
        }
    }
}

thread_local! {
    static RUNTIME: RefCell<Runtime> = RefCell::new(Runtime::new(0, false));
}

pub(crate) fn begin(seed: u64, is_traced: bool) {
    RUNTIME.set(Runtime::new(seed, is_traced));
}

/// Until `main` returns, or there is a violation.
pub(crate) fn run(main: impl Future<Output = ()> + 'static) -> Result<(), String> {
    Rc::<Process>::default().spawn(async {
        main.await;
        RUNTIME.with_borrow_mut(|it| _ = it.verdict.get_or_insert(Ok(())));
    });
    for _ in 0..MAX_POLLS {
        let (id, mut task) = RUNTIME.with_borrow_mut(Runtime::next).ok_or("nothing can run")?;
        let polled = task.future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if polled.is_pending() && task.process.lives() {
            RUNTIME.with_borrow_mut(|it| it.tasks[id] = Some(task));
        }
        if let Some(verdict) = RUNTIME.with_borrow_mut(|it| it.verdict.take()) {
            return verdict;
        }
    }
    Err("the job spins".into())
}

pub(crate) fn end() -> Tally {
    drop(RUNTIME.with_borrow_mut(|it| std::mem::take(&mut it.tasks)));
    RUNTIME.with_borrow(|it| it.tally.clone())
}

/// The default one is on no side of any partition.
#[derive(Default)]
pub(crate) struct Process {
    /// Stands for it in a set of processes. Two share one only in a long run.
    pub(crate) bit: u64,
    is_dead: Cell<bool>,
    wakes_at: Cell<u64>,
}

impl Process {
    pub(crate) fn new() -> Rc<Self> {
        let number = RUNTIME.with_borrow_mut(|it| (it.processes, it.processes += 1).0);
        Rc::new(Self { bit: 1 << (number % 64), ..Self::default() })
    }

    pub(crate) fn lives(&self) -> bool {
        !self.is_dead.get()
    }

    pub(crate) fn spawn(self: &Rc<Self>, future: impl Future<Output = ()> + 'static) {
        if self.lives() {
            let task = Task { process: self.clone(), future: Box::pin(future) };
            RUNTIME.with_borrow_mut(|it| {
                it.wake(it.tasks.len(), it.now);
                it.tasks.push(Some(task));
            });
        }
    }

    pub(crate) fn pause(&self, time: u64) {
        self.wakes_at.set(self.wakes_at.get().max(now() + time));
    }

    /// A task that kills its own process goes on to its next wait.
    pub(crate) fn kill(&self) {
        self.is_dead.set(true);
        let dead = |task: &mut Option<Task>| task.take_if(|it| !it.process.lives());
        drop(RUNTIME.with_borrow_mut(|it| Vec::from_iter(it.tasks.iter_mut().filter_map(dead))));
    }
}

pub(crate) fn now() -> u64 {
    RUNTIME.with_borrow(|it| it.now)
}

pub(crate) fn current() -> TaskId {
    RUNTIME.with_borrow(|it| it.current)
}

pub(crate) fn wake(task: TaskId) {
    RUNTIME.with_borrow_mut(|it| it.wake(task, it.now));
}

pub(crate) async fn sleep(time: u64) {
    let until = RUNTIME.with_borrow_mut(|it| (it.now + time, it.wake(it.current, it.now + time)).0);
    poll_fn(|_| if now() >= until { Poll::Ready(()) } else { Poll::Pending }).await;
}

pub(crate) fn random(range: Range<u64>) -> u64 {
    RUNTIME.with_borrow_mut(|it| it.random.u64(range))
}

/// Never, if `odds` is 0.
pub(crate) fn one_in(odds: u64) -> bool {
    odds > 0 && random(0..odds) == 0
}

pub(crate) fn pick<T>(choices: impl IntoIterator<Item = T>) -> Option<T> {
    let mut all = Vec::from_iter(choices);
    (!all.is_empty()).then(|| all.swap_remove(random(0..all.len() as u64) as usize))
}

pub(crate) fn count(event: Event) {
    RUNTIME.with_borrow_mut(|it| it.tally.count(event));
}

/// Ends the run with a violation, once this task waits.
pub(crate) fn fail(what: String) {
    RUNTIME.with_borrow_mut(|it| _ = it.verdict.get_or_insert(Err(what)));
}

pub(crate) fn print(line: fmt::Arguments<'_>) {
    if RUNTIME.with_borrow(|it| it.is_traced) {
        println!("{:>10.3} ms  {line}", now() as f64 / MS as f64);
    }
}

macro_rules! check {
    ($holds:expr, $($what:tt)*) => {{
        let holds: bool = $holds;
        if !holds {
            $crate::runtime::fail(format!($($what)*));
        }
    }};
}

macro_rules! trace {
    ($($line:tt)*) => { $crate::runtime::print(format_args!($($line)*)) };
}

pub(crate) use {check, trace};
