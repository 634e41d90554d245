//! Follows the job of one name, through each of its runs.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::SystemTime;

use sateen_job_folder::JobDir;
use sateen_jobs::JobHandle;
use sateen_journal::JournalReader;
use sateen_model::Error;
use sateen_status::{Event, Recorded};
use serde::Serialize;
use serde_json::Value;

use crate::curves::Curves;

/// Only this many of the newest events are served. `sateen events` has more.
const MAX_EVENTS: usize = 10_000;

pub(crate) struct Watch {
    dir: JobDir,
    run: RefCell<Rc<Run>>,
}

pub(crate) struct Run {
    pub(crate) handle: JobHandle,
    /// The modification time of the stored job file, which tells one run from the next.
    began: Option<SystemTime>,
    events: RefCell<(JournalReader, VecDeque<Described>)>,
    history: RefCell<(JournalReader, Curves)>,
}

/// An event, with what `sateen events` says of it.
#[derive(Clone, Serialize)]
pub(crate) struct Described {
    #[serde(flatten)]
    recorded: Recorded,
    text: String,
    trouble: bool,
}

fn began(dir: &JobDir) -> Option<SystemTime> {
    dir.job_file().metadata().and_then(|file| file.modified()).ok()
}

impl Watch {
    pub(crate) async fn open(dir: JobDir) -> Result<Self, Error> {
        let run = Run::open(&dir).await?.into();
        Ok(Self { dir, run })
    }

    /// The job's latest run.
    pub(crate) async fn run(&self) -> Result<Rc<Run>, Error> {
        if self.run.borrow().began != began(&self.dir) {
            let next = Run::open(&self.dir).await?;
            self.run.replace(next);
        }
        Ok(self.run.borrow().clone())
    }
}

impl Run {
    async fn open(dir: &JobDir) -> Result<Rc<Self>, Error> {
        let began = began(dir);
        let handle = JobHandle::open(dir.clone()).await?;
        let events = (handle.events(), VecDeque::new()).into();
        let history = (handle.history(), Curves::default()).into();
        Ok(Rc::new(Self { handle, began, events, history }))
    }

    pub(crate) async fn events_after(&self, number: Option<u64>) -> Result<Vec<Described>, Error> {
        self.handle.site.refresh(&|_| false).await?;
        let (journal, events) = &mut *self.events.borrow_mut();
        while let Some(recorded) = journal.read::<Recorded>() {
            if events.len() == MAX_EVENTS {
                events.pop_front();
            }
            let (event, text) = (&recorded.event, recorded.event.to_string());
            let trouble = event.is_trouble() || matches!(event, Event::JobFailed { .. });
            events.push_back(Described { recorded, text, trouble });
        }
        Ok(events.iter().filter(|it| Some(it.recorded.number) > number).cloned().collect())
    }

    pub(crate) async fn curves(&self, metric: &str) -> Result<Value, Error> {
        self.handle.site.refresh(&|_| false).await?;
        let (journal, curves) = &mut *self.history.borrow_mut();
        while let Some(sample) = journal.read() {
            curves.add(sample);
        }
        Ok(curves.with(metric))
    }
}
