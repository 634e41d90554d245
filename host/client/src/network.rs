//! The thread that talks to the master and the store, and the way to give it work.

use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread;

use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use sateen_wire::Welcome;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use crate::session::{Entry, Session};
use crate::waiting::Pending;
use crate::{Error, Result};

type Task = Box<dyn FnOnce(Rc<Session>) -> LocalBoxFuture<'static, ()> + Send>;

/// What the thread reports of an attached instance as it leaves.
type Outcome = Arc<Mutex<std::result::Result<(), String>>>;

pub(crate) struct Network {
    /// The thread's queue, with at most one task for each blocked caller and each watch.
    /// `None` ends the thread.
    tasks: UnboundedSender<Option<Task>>,
    /// Waiting on this fails once the thread has ended. The first caller of `close` takes it.
    thread: Mutex<Option<Pending<Welcome>>>,
    outcome: Outcome,
}

impl Network {
    pub(crate) fn join(entry: Entry) -> Result<(Self, Welcome)> {
        let (tasks, queue) = unbounded_channel();
        let ((joined, welcome), (wanted, unwanted)) = (mpsc::channel(), oneshot::channel());
        let outcome =
            Outcome::new(Err("dropped its connection without `finish` or `close`".into()).into());
        let concluded = outcome.clone();
        // The future is not `Send` once it runs, so it is made on the thread.
        let run = move || {
            let run = sateen_wire::block_on(async {
                let (session, welcome) = tokio::select! {
                    joined = Session::join(entry) => joined?,
                    _ = unwanted => return Ok(()),
                };
                drop(joined.send(Ok(welcome)));
                serve(Rc::new(session), queue, concluded).await;
                Ok(())
            });
            if let Err(error) = run.map_err(Error::io).flatten() {
                drop(joined.send(Err(error)));
            }
        };
        thread::Builder::new().name("sateen-client".into()).spawn(run).map_err(Error::io)?;
        let mut thread = Pending::new(welcome, wanted);
        let welcome = thread.wait()?;
        Ok((Self { tasks, thread: Some(thread).into(), outcome }, welcome))
    }

    /// Runs `task` to its end. If the connection closes first, the task is dropped.
    pub(crate) fn spawn(&self, task: impl AsyncFnOnce(&Session) + Send + 'static) {
        let task: Task = Box::new(|session| Box::pin(async move { task(&session).await }));
        drop(self.tasks.send(Some(task)));
    }

    /// Runs `task`, which can send many results. Dropping the returned value cancels it.
    pub(crate) fn stream<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce(&Session, mpsc::Sender<Result<T>>) + Send + 'static,
    ) -> Pending<T> {
        let ((sender, results), (wanted, unwanted)) = (mpsc::channel(), oneshot::channel());
        self.spawn(async move |session| {
            tokio::select! {
                biased;
                () = task(session, sender) => {}
                _ = unwanted => {}
            }
        });
        Pending::new(results, wanted)
    }

    /// Runs `task`, which has one result. Dropping the returned value cancels it.
    pub(crate) fn start<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce(&Session) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        self.stream(async move |session, done| drop(done.send(task(session).await)))
    }

    pub(crate) fn conclude(&self, outcome: std::result::Result<(), String>) {
        *self.outcome.lock() = outcome;
    }

    /// Ends the thread, and waits until it has left the job.
    pub(crate) fn close(&self) -> Result<()> {
        drop(self.tasks.send(None));
        let thread = self.thread.lock().take();
        match thread.map(|mut thread| thread.wait()) {
            Some(Err(Error::Interrupted)) => Err(Error::Interrupted),
            _ => Ok(()),
        }
    }
}

async fn serve(session: Rc<Session>, mut queue: UnboundedReceiver<Option<Task>>, outcome: Outcome) {
    let shared = session.clone();
    spawn_local(async move {
        tokio::join!(shared.stay_live(), shared.keep_storing_metrics(), shared.follow_maps())
    });
    while let Some(Some(task)) = queue.recv().await {
        spawn_local(task(session.clone()));
    }
    drop(queue);
    let outcome = outcome.lock().clone();
    session.leave(outcome).await;
}
