//! Fits the other files to the layout of the first.

use std::path::Path;

use super::head::Head;
use super::{Layout, Role};
use crate::labels::Labels;
use crate::lines::Sample;

impl Layout {
    /// The head of another file, whose label is where this one's is unless it is named.
    fn head_of<'a>(&self, sample: &'a Sample, labels: &Labels) -> Result<Head<'a>, String> {
        let mut head = Head::read(sample, Some((self.separator, self.columns.len())), labels)?;
        let label = self.label();
        if self.has_header() && head.named(&self.columns[label].0).is_some() {
            head.assume_header();
        } else if label < head.fields
            && !self.known_labels.iter().any(|it| head.has_name(label, it))
        {
            head.find_header(label, labels);
        }
        Ok(head)
    }

    /// Fails unless `head` has as many columns, and these names for those that `matter`.
    fn compare(
        &self,
        path: &Path,
        head: &Head<'_>,
        matter: fn(Role) -> bool,
    ) -> Result<(), String> {
        let (path, fields) = (path.display(), self.columns.len());
        if head.fields != fields {
            return Err(format!("it has {} columns, and {path} has {fields}", head.fields));
        }
        let mut columns = self.columns.iter().enumerate();
        match columns.find(|(at, (name, role))| matter(*role) && !head.has_name(*at, name)) {
            Some((at, (name, _))) if self.has_header() && head.header_line().is_some() => {
                let (number, own) = (at + 1, head.name(at));
                Err(format!("its column {number} is `{own}`, and in {path} it is `{name}`"))
            }
            _ => Ok(()),
        }
    }

    /// Of a training file that goes on from this one, which is at `path`.
    pub(crate) fn follow(
        &self,
        path: &Path,
        sample: &Sample,
        labels: &Labels,
    ) -> Result<Self, String> {
        let head = self.head_of(sample, labels)?;
        self.compare(path, &head, |_| true)?;
        let mut columns = self.columns.clone();
        if !self.has_header() && head.header_line().is_some() {
            columns = (0..head.fields).map(|at| (head.name(at), columns[at].1)).collect();
        }
        Self::new(&head, sample, columns, self.known_labels.clone())
    }

    /// Of a test file. If both files have headers, their columns may come in another order.
    pub(crate) fn adapt(
        &self,
        path: &Path,
        sample: &Sample,
        labels: &Labels,
    ) -> Result<Self, String> {
        let head = self.head_of(sample, labels)?;
        let is_named = self.has_header() && head.named(&self.columns[self.label()].0).is_some();
        let columns = if is_named && self.compare(path, &head, |_| true).is_err() {
            let mut columns = vec![(String::new(), Role::Ignored); head.fields];
            for column in self.columns.iter().filter(|(_, role)| *role != Role::Ignored) {
                let missing =
                    || format!("it lacks the column `{}` of {}", column.0, path.display());
                let own = &mut columns[head.named(&column.0).ok_or_else(missing)?];
                if own.1 != Role::Ignored {
                    let (path, name) = (path.display(), &column.0);
                    return Err(format!(
                        "its columns differ from those of {path}, where two are called `{name}`"
                    ));
                }
                own.clone_from(column);
            }
            columns.into()
        } else {
            self.compare(path, &head, Role::is_feature)?;
            self.columns.clone()
        };
        Self::new(&head, sample, columns, self.known_labels.clone())
    }

    fn label(&self) -> usize {
        self.columns.iter().position(|(_, role)| *role == Role::Label).unwrap_or(0)
    }
}
