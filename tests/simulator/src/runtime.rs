//! Runs the tasks of all simulated processes on one thread, in virtual time.
//!
//! It is the only source of time and chance, and breaks ties by arrival, so a seed fixes a run.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use fastrand::Rng;
use sateen_model::mix;

use crate::{Event, Tally};

/// Times are in microseconds.
pub(crate) const MS: u64 = 1000;
/// Far more than any job takes. It ends a run that spins while no time passes.
const MAX_POLLS: u64 = 20_000_000;

type TaskId = usize;

struct Task {
    process: Rc<Process>,
    future: Pin<Box<dyn Future<Output = ()>>>,
    waker: Waker,
}

struct WakeTask(TaskId);

impl Wake for WakeTask {
    fn wake(self: Arc<Self>) {
        RUNTIME.with_borrow_mut(|it| it.ready.push_back(self.0));
    }
}

struct Runtime {
    now: u64,
    random: Rng,
    ready: VecDeque<TaskId>,
    /// By time, and then by arrival.
    timers: BTreeMap<(u64, u64), Waker>,
    arrivals: u64,
    tasks: Vec<Option<Task>>,
    processes: u32,
    verdict: Option<Result<(), String>>,
    tally: Tally,
    is_traced: bool,
}

impl Runtime {
    fn new(seed: u64, is_traced: bool) -> Self {
        Self {
            now: 0,
            random: Rng::with_seed(mix(seed)),
            ready: VecDeque::new(),
            timers: BTreeMap::new(),
            arrivals: 0,
            tasks: Vec::new(),
            processes: 0,
            verdict: None,
            tally: Tally::default(),
            is_traced,
        }
    }

    fn set_timer(&mut self, at: u64, waker: Waker) -> (u64, u64) {
        self.arrivals += 1;
        self.timers.insert((at, self.arrivals), waker);
        (at, self.arrivals)
    }

    /// Takes out the next task that is ready, and whose process is not paused.
    fn next_ready(&mut self) -> Option<(TaskId, Task)> {
        loop {
            let id = self.ready.pop_front()?;
            let Some(Some(task)) = self.tasks.get(id) else { continue };
            let (wakes_at, waker) = (task.process.wakes_at.get(), &task.waker);
            if wakes_at <= self.now {
                self.tally.fingerprint = mix(self.tally.fingerprint ^ self.now ^ (id as u64) << 40);
                return Some((id, self.tasks[id].take()?));
            }
            let (waker, at) = (waker.clone(), wakes_at + self.random.u64(..100));
            self.set_timer(at, waker);
        }
    }
}

/// The next task to run, for which time passes if none is ready.
fn next() -> Option<(TaskId, Task)> {
    loop {
        if let Some(next) = RUNTIME.with_borrow_mut(Runtime::next_ready) {
            return Some(next);
        }
        let ((at, _), waker) = RUNTIME.with_borrow_mut(|it| it.timers.pop_first())?;
        RUNTIME.with_borrow_mut(|it| it.now = at);
        waker.wake();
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
        let (id, mut task) = next().ok_or("nothing can run")?;
        let polled = task.future.as_mut().poll(&mut Context::from_waker(&task.waker));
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
    // Dropping a task can spawn another.
    let take = || {
        RUNTIME
            .with_borrow_mut(|it| (std::mem::take(&mut it.tasks), std::mem::take(&mut it.timers)))
    };
    while !take().0.is_empty() {}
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
            RUNTIME.with_borrow_mut(|it| {
                let (future, waker) = (Box::pin(future), Arc::new(WakeTask(it.tasks.len())).into());
                it.ready.push_back(it.tasks.len());
                it.tasks.push(Some(Task { process: self.clone(), future, waker }));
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

pub(crate) async fn sleep(time: u64) {
    struct Timer((u64, u64));
    impl Drop for Timer {
        fn drop(&mut self) {
            drop(RUNTIME.with_borrow_mut(|it| it.timers.remove(&self.0)));
        }
    }
    let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let timer = Timer(RUNTIME.with_borrow_mut(|it| it.set_timer(it.now + time, waker)));
    poll_fn(|_| if now() >= timer.0.0 { Poll::Ready(()) } else { Poll::Pending }).await;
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
