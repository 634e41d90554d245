//! One state of a model, which stays as it is for as long as anyone holds it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sateen_model::{Parameter, ParameterId, Refusal, Revision, choices};

use crate::TableView;

#[derive(Default)]
pub struct Snapshot {
    pub(crate) revision: Revision,
    pub(crate) tables: BTreeMap<ParameterId, TableView>,
    pub(crate) tensors: BTreeMap<ParameterId, Tensor>,
    /// The tables that were not chosen.
    pub(crate) left_out: Vec<Arc<Parameter>>,
}

/// A dense tensor or a buffer.
#[derive(Clone)]
pub struct Tensor {
    pub parameter: Arc<Parameter>,
    pub values: Arc<Vec<f32>>,
    /// It is another whenever the values may be.
    pub version: u64,
}

impl Snapshot {
    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn tables(&self) -> impl Iterator<Item = &TableView> {
        self.tables.values()
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.values()
    }

    fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let tensors = self.tensors().map(|it| &*it.parameter);
        self.tables()
            .map(TableView::parameter)
            .chain(tensors)
            .chain(self.left_out.iter().map(|it| &**it))
    }

    /// Whether the job has a parameter of this name, even one that is not kept here.
    pub fn knows(&self, name: &str) -> bool {
        self.parameters().any(|it| it.name() == name)
    }

    /// The name of a parameter that this has and `other` does not.
    pub fn lacking_in(&self, other: &Self) -> Option<&str> {
        let names = BTreeSet::from_iter(other.parameters().map(Parameter::name));
        self.parameters().map(Parameter::name).find(|it| !names.contains(it))
    }

    pub fn table(&self, name: &str) -> Result<&TableView, Refusal> {
        self.tables.get(&ParameterId::of(name)).ok_or_else(|| self.lacks(name, true))
    }

    pub fn tensor(&self, name: &str) -> Result<&Tensor, Refusal> {
        self.tensors.get(&ParameterId::of(name)).ok_or_else(|| self.lacks(name, false))
    }

    fn lacks(&self, name: &str, is_table: bool) -> Refusal {
        let kind = if is_table { "table" } else { "dense tensor" };
        match self.parameters().find(|it| it.name() == name) {
            Some(it) if it.is_table() == is_table => {
                it.invalid("it is not among the chosen `tables`")
            }
            Some(it) => it.invalid(format!("it is no {kind}")),
            None => {
                let alike = self.parameters().filter(|it| it.is_table() == is_table);
                let mut names = Vec::from_iter(alike.map(Parameter::name));
                names.sort_unstable();
                let (step, hint) = (self.revision.step, choices(name, names));
                Refusal::Invalid(format!("the model has no {kind} `{name}` at step {step}; {hint}"))
            }
        }
    }
}
