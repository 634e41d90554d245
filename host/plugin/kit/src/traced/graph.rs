//! The expression graph of an optimizer, and how often each of its values must be computed.

use serde::Deserialize;

use super::instructions::Operation;

/// The most nodes, and the most sums over a row that wait for one another. Each is a pass.
const MOST: (usize, usize) = (1000, 8);
/// The step, the updates, whether the batch is sparse, and the width come before the parameters.
const KNOWN_SCALARS: usize = 4;

#[derive(Deserialize)]
pub(super) struct Graph {
    /// As `Parameter` in `plugins/traced`.
    pub(super) parameters: Vec<(String, String, String, Vec<f64>)>,
    /// As `State` there.
    pub(super) slots: Vec<(String, bool, f32, Option<usize>)>,
    /// Each comes after its arguments.
    pub(super) nodes: Vec<Node>,
    /// The nodes of the new weights, and of each slot.
    outputs: Vec<usize>,
    #[serde(skip)]
    pub(super) timings: Vec<Timing>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Node {
    /// The bits of an `f64`, since JSON has no infinity.
    Constant(u64),
    Scalar(usize),
    /// The weights, the gradients, and then each slot.
    Column(usize),
    Apply(Operation, Vec<usize>),
    /// Joins a row's values with this operation.
    Reduce(Operation, [usize; 1]),
}

/// What a node has one value for.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    #[default]
    Batch,
    Row,
    Element,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Timing {
    pub(super) level: Level,
    /// The passes over a row that come before the value is known.
    pub(super) passes: usize,
}

impl Node {
    pub(super) fn arguments(&self) -> &[usize] {
        match self {
            Self::Apply(_, arguments) => arguments,
            Self::Reduce(_, argument) => argument,
            _ => &[],
        }
    }
}

impl Graph {
    pub(super) fn read(json: &[u8]) -> Result<Self, String> {
        let foreign = |why: &dyn ToString| {
            let why = why.to_string();
            format!("Python's `sateen` is of another version than this command ({why})")
        };
        let mut graph: Self = serde_json::from_slice(json).map_err(|error| foreign(&error))?;
        if graph.nodes.len() > MOST.0 {
            return Err(format!("an optimizer can have at most {} operations", MOST.0));
        }
        for node in &graph.nodes {
            graph.timings.push(graph.timing(node).ok_or_else(|| foreign(&"a node is malformed"))?);
        }
        if graph.passes() > MOST.1 {
            return Err(format!(
                "at most {} sums or maxima over a row can depend on each other",
                MOST.1
            ));
        }
        let fits = |(column, node): (usize, usize)| {
            graph.timings.get(node).is_some_and(|it| Some(it.level) <= graph.level_of(column))
        };
        let is_whole = graph.outputs.len() == 1 + graph.slots.len() && graph.stores().all(fits);
        is_whole.then_some(graph).ok_or_else(|| foreign(&"a result is malformed"))
    }

    fn timing(&self, node: &Node) -> Option<Timing> {
        let latest = node.arguments().iter().try_fold(Timing::default(), |all, &it| {
            let Timing { level, passes } = *self.timings.get(it)?;
            Some(Timing { level: all.level.max(level), passes: all.passes.max(passes) })
        })?;
        let scalars = || KNOWN_SCALARS + self.parameters.iter().map(|it| it.3.len()).sum::<usize>();
        match node {
            Node::Constant(_) => Some(latest),
            Node::Scalar(place) => (*place < scalars()).then_some(latest),
            Node::Column(column) => Some(Timing { level: self.level_of(*column)?, passes: 0 }),
            Node::Apply(operation, all) => (all.len() == operation.arity()).then_some(latest),
            Node::Reduce(operation, _) => (latest.level == Level::Element
                && operation.neutral().is_some())
            .then_some(Timing { level: Level::Row, passes: latest.passes + 1 }),
        }
    }

    pub(super) fn columns(&self) -> usize {
        2 + self.slots.len()
    }

    pub(super) fn level_of(&self, column: usize) -> Option<Level> {
        let is_per_row = column >= 2 && self.slots.get(column - 2)?.1;
        Some(if is_per_row { Level::Row } else { Level::Element })
    }

    pub(super) fn passes(&self) -> usize {
        self.timings.iter().map(|it| it.passes).max().unwrap_or(0)
    }

    /// Each column that is written, with its node.
    pub(super) fn stores(&self) -> impl Iterator<Item = (usize, usize)> {
        [0].into_iter().chain(2..).zip(self.outputs.iter().copied())
    }

    /// The nodes that `roots` need, in order, without looking past one that `is_known`.
    pub(super) fn needed(
        &self,
        roots: impl Iterator<Item = usize>,
        is_known: impl Fn(Level) -> bool,
    ) -> Vec<usize> {
        let mut is_needed = vec![false; self.nodes.len()];
        roots.for_each(|root| is_needed[root] = true);
        for (place, node) in self.nodes.iter().enumerate().rev() {
            is_needed[place] &= !is_known(self.timings[place].level);
            if is_needed[place] {
                node.arguments().iter().for_each(|&it| is_needed[it] = true);
            }
        }
        (0..self.nodes.len()).filter(|&it| is_needed[it]).collect()
    }
}
