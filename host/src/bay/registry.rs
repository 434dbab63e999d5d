//! The *registry* has a host's providers of named ops, and the program's handles on those ops.
//!
//! Each handle has a plan on every provider that can serve it, and reads its list of plans with no lock.
//! So a change of provider closes no gate: it only stores new lists. No plugin is called, and no plan is
//! dropped, under the registry's lock.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::SystemTime;

use arc_swap::ArcSwap;
use hotbay_cpu_backend::SpareThreads;
use hotbay_plugin_api::{ErrorKind, OpMemory};
use parking_lot::{Condvar, Mutex};
use serde_json::Value;
use slab::Slab;

use super::Bay;
use super::device::Device;
use super::provider::{Plan, Provider};
use super::shapes::Shapes;
use crate::backend::{PlanTerms, Space};
use crate::definition::{Attributes, Definition, OpCase};
use crate::error::{Code, Error, Result};

/// What decides a provider's place among those of one op.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Rank {
    pub(crate) priority: i32,
    /// When its file was written. Of two equals, the one that came later is tried first.
    pub(crate) modified: Option<SystemTime>,
    /// It is quarantined or unhealthy, so it gets only the calls that no other takes.
    pub(crate) is_doubted: bool,
    /// Its file has gone. It serves only the handles that have no other provider.
    pub(crate) is_unwanted: bool,
}

/// The shapes in use of one op, each with its fingerprint.
pub(super) type OpShapes = Shapes<(u64, OpCase)>;

/// The part of a named op that the program's handle and the registry share.
pub(crate) struct OpCell {
    pub(crate) definition: Arc<Definition>,
    pub(crate) attributes: Attributes,
    pub(crate) terms: PlanTerms,
    pub(crate) device: Arc<Device>,
    /// The plans that a call tries, best first.
    pub(crate) plans: ArcSwap<Vec<Arc<Plan>>>,
    pub(super) shapes: Arc<OpShapes>,
    bay: Arc<Bay>,
    /// The program has a fallback of its own for the op.
    is_optional: bool,
}

/// What a program asks for.
pub(crate) struct Wanted<'a> {
    pub(crate) op: &'a str,
    pub(crate) attributes: &'a Value,
    pub(crate) is_optional: bool,
}

#[derive(Default)]
pub(crate) struct Registry {
    state: Mutex<State>,
    changed: Condvar,
    /// It rises with every change to the providers or their ranks.
    version: AtomicU64,
    pub(super) threads: SpareThreads,
}

#[derive(Default)]
struct State {
    /// Best first.
    entries: Vec<Entry>,
    handles: Slab<Handle>,
    shapes: Vec<(String, Option<OpMemory>, Arc<OpShapes>)>,
    /// Every plugin of the host's first scan has started or failed.
    is_settled: bool,
}

#[derive(Clone)]
struct Entry {
    provider: Arc<Provider>,
    rank: Rank,
    /// Until it does, it only gets plans.
    is_serving: bool,
}

struct Handle {
    cell: Arc<OpCell>,
    /// Those of all entries, whether or not calls try them.
    plans: Vec<Arc<Plan>>,
}

impl Entry {
    /// Whether a new handle may rest on it.
    fn is_available(&self, is_optional: bool) -> bool {
        self.is_serving && !self.rank.is_unwanted && !(is_optional && self.rank.is_doubted)
    }
}

impl Handle {
    fn plan_of(&self, provider: &Arc<Provider>) -> Option<&Arc<Plan>> {
        self.plans.iter().find(|plan| Arc::ptr_eq(&plan.provider, provider))
    }

    /// Whether one of these entries has a plan for it.
    fn has_any<'a>(&self, mut entries: impl Iterator<Item = &'a Entry>) -> bool {
        entries.any(|entry| self.plan_of(&entry.provider).is_some())
    }

    /// Returns the list that calls had before.
    fn relist(&self, entries: &[Entry]) -> Arc<Vec<Arc<Plan>>> {
        let has_wanted = self.has_any(entries.iter().filter(|entry| entry.is_available(false)));
        // A backend's next generation is listed ahead of its swap, since a call that the swap holds
        // back will need it. No stream runs a plan of a generation that it is not on.
        let tried = entries.iter().filter(|Entry { provider, rank, is_serving }| {
            (*is_serving || !provider.offering.is_op_plugin()) && !(rank.is_unwanted && has_wanted)
        });
        self.cell
            .plans
            .swap(Arc::new(tried.filter_map(|it| self.plan_of(&it.provider).cloned()).collect()))
    }
}

/// Whether one of these plans will serve, however the swaps in progress end.
fn is_secure(plans: &[Arc<Plan>], entries: &[Entry]) -> bool {
    let has_plan =
        |entry: &Entry| plans.iter().any(|plan| Arc::ptr_eq(&plan.provider, &entry.provider));
    let builds = |id| entries.iter().filter(move |entry| entry.provider.id == id);
    entries.iter().any(|entry| entry.is_serving && builds(&*entry.provider.id).all(has_plan))
}

impl Registry {
    /// One for checks, which has no scan to wait for.
    pub(crate) fn private() -> Arc<Self> {
        let registry = Arc::<Self>::default();
        registry.settle();
        registry
    }

    pub(crate) fn settle(&self) {
        self.state.lock().is_settled = true;
        self.changed.notify_all();
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.state.lock().is_settled
    }

    /// Returns whether it had to wait.
    pub(crate) fn wait_until_settled(&self) -> bool {
        let mut state = self.state.lock();
        let was_settled = state.is_settled;
        self.changed.wait_while(&mut state, |state| !state.is_settled);
        !was_settled
    }

    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    /// Applies `change` to the entries, and then gives every handle its new list.
    fn change(&self, change: &mut dyn FnMut(&mut Vec<Entry>) -> Result<()>) -> Result<()> {
        let (mut before, mut lists, mut plans) = Default::default();
        let mut state = self.state.lock();
        let State { entries, handles, .. } = &mut *state;
        Vec::clone_from(&mut before, entries);
        change(entries)?;
        entries.sort_by_cached_key(|Entry { provider, rank, is_serving }| {
            let place =
                (Reverse(rank.priority), !provider.offering.is_op_plugin(), Reverse(rank.modified));
            (rank.is_unwanted, rank.is_doubted, place, provider.id.clone(), !is_serving)
        });
        let is_gone = |provider: &Arc<Provider>| {
            entries.iter().all(|it| !Arc::ptr_eq(&it.provider, provider))
        };
        for Entry { provider, .. } in before.iter().filter(|entry| is_gone(&entry.provider)) {
            provider.retire();
        }
        for (_, handle) in handles {
            Vec::extend(&mut plans, handle.plans.extract_if(.., |plan| is_gone(&plan.provider)));
            Vec::push(&mut lists, handle.relist(entries));
        }
        self.version.fetch_add(1, Release);
        self.changed.notify_all();
        Ok(())
    }

    /// Gives a provider that does not serve yet a plan for every handle. It is refused if it disagrees
    /// with the others on a signature, or if it would leave a handle with nothing when it replaces the
    /// provider of its id. Either way it stays enlisted until it is [withdrawn](Self::withdraw).
    pub(crate) fn enlist(
        &self,
        provider: &Arc<Provider>,
        rank: Rank,
        proceed: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        // From here on, a new handle makes its own plan on this provider.
        self.change(&mut |entries| {
            proceed()?;
            for Entry { provider: other, .. } in &*entries {
                for definition in &other.offering.definitions {
                    provider.offering.check_agreement(
                        definition,
                        format_args!("the serving \"{}\"", other.id),
                    )?;
                }
            }
            entries.push(Entry { provider: provider.clone(), rank, is_serving: false });
            Ok(())
        })?;
        let cells: Vec<_> =
            self.state.lock().handles.iter().map(|(at, it)| (at, it.cell.clone())).collect();
        for (index, cell) in cells {
            provider.offering.check_agreement(&cell.definition, "the program's op")?;
            proceed()?;
            let plan = match provider.offers(&cell.terms.op, &cell.device, cell.terms.space) {
                true => provider.prepare(&cell.bay, &cell.terms).map(Some),
                false => Ok(None),
            };
            let mut plan =
                plan.or_else(
                    |it| if it.kind() == ErrorKind::Unsupported { Ok(None) } else { Err(it) },
                )?;
            let mut state = self.state.lock();
            let State { entries, handles, .. } = &mut *state;
            let Some(handle) = handles.get_mut(index).filter(|it| Arc::ptr_eq(&it.cell, &cell))
            else {
                continue;
            };
            if handle.plan_of(provider).is_none()
                && entries.iter().any(|it| Arc::ptr_eq(&it.provider, provider))
            {
                handle.plans.extend(plan.take());
            }
            let is_replaced = |entry: &&Entry| entry.is_serving && entry.provider.id == provider.id;
            if handle.has_any(entries.iter().filter(is_replaced))
                && !is_secure(&handle.plans, entries)
            {
                let PlanTerms { op, attributes, .. } = &cell.terms;
                let message =
                    format!("it lacks {op} with {attributes}, which the program is using");
                return Err(Error::new(
                    Code::MISSING_CAPABILITY,
                    message,
                    "use a build that has it",
                ));
            }
        }
        self.change(&mut |_| Ok(()))
    }

    /// An enlisted provider takes the place of any other with its id.
    pub(crate) fn serve(&self, provider: &Arc<Provider>) {
        let _ = self.change(&mut |entries| {
            entries.retain_mut(|entry| {
                let is_it = Arc::ptr_eq(&entry.provider, provider);
                entry.is_serving |= is_it;
                is_it || entry.provider.id != provider.id
            });
            Ok(())
        });
    }

    /// Takes out the providers with this id: only one that does not serve yet, or all.
    pub(crate) fn withdraw(&self, id: &str, even_if_serving: bool) {
        let is_it =
            |entry: &Entry| entry.provider.id == id && (even_if_serving || !entry.is_serving);
        if self.state.lock().entries.iter().any(is_it) {
            let _ = self.change(&mut |entries| {
                entries.retain(|entry| !is_it(entry));
                Ok(())
            });
        }
    }

    pub(crate) fn set_rank(&self, id: &str, rank: Rank) {
        let is_stale =
            |entry: &Entry| entry.provider.id == id && entry.is_serving && entry.rank != rank;
        if self.state.lock().entries.iter().any(is_stale) {
            let _ = self.change(&mut |entries| {
                for entry in entries.iter_mut().filter(|entry| is_stale(entry)) {
                    entry.rank = rank;
                }
                Ok(())
            });
        }
    }

    /// The providers that serve, best first.
    pub(crate) fn serving(&self) -> Vec<(Arc<Provider>, Rank)> {
        let state = self.state.lock();
        state
            .entries
            .iter()
            .filter(|it| it.is_serving)
            .map(|it| (it.provider.clone(), it.rank))
            .collect()
    }

    /// Whether the calls on some handle may reach the provider with this id.
    pub(crate) fn is_in_use(&self, id: &str) -> bool {
        let state = self.state.lock();
        state
            .handles
            .iter()
            .any(|(_, it)| it.cell.plans.load().iter().any(|plan| plan.provider.id == id))
    }

    /// Whether some handle has no provider but this one, and the program no fallback.
    pub(crate) fn is_needed(&self, id: &str) -> bool {
        let state = self.state.lock();
        let serving = |is_it: bool| {
            state.entries.iter().filter(move |it| it.is_serving && (it.provider.id == id) == is_it)
        };
        let mut handles = state.handles.iter().map(|(_, handle)| handle);
        handles.any(|it| {
            !it.cell.is_optional && it.has_any(serving(true)) && !it.has_any(serving(false))
        })
    }

    /// The shapes in use of an op, each with its sort of memory and its estimated number of calls.
    pub(crate) fn shapes_of(&self, op: &str) -> Vec<(Option<OpMemory>, OpCase, u64)> {
        let state = self.state.lock();
        let all =
            state.shapes.iter().filter(|(name, ..)| name == op).flat_map(|(_, memory, shapes)| {
                shapes
                    .by_work(|(_, case)| case.bytes())
                    .into_iter()
                    .map(|((_, case), calls)| (*memory, case, calls))
            });
        all.collect()
    }

    /// Makes a handle, and returns its place with its cell. It is `None` if nobody provides the op.
    pub(crate) fn open(
        &self,
        bay: &Arc<Bay>,
        device: &Arc<Device>,
        wanted: &Wanted,
    ) -> Result<Option<(usize, Arc<OpCell>)>> {
        let (&Wanted { op, attributes, is_optional }, space) = (wanted, Space::of(&device.facts()));
        loop {
            let (version, mut entries) = {
                let state = self.state.lock();
                (self.version(), state.entries.clone())
            };
            entries.retain(|entry| entry.provider.offers(op, device, space));
            let Some(best) = entries.iter().find(|entry| entry.is_available(is_optional)) else {
                return Ok(None);
            };
            let definition = best.provider.offering.find(op).expect("it offers the op").clone();
            let attributes = definition.signature.attributes(attributes.clone())?;
            let is_unchecked = definition.signature.unchecked_operand().is_some();
            let terms = PlanTerms {
                op: op.to_owned(),
                attributes: attributes.json.clone(),
                space,
                is_unchecked,
            };
            let prepared: Vec<_> =
                entries.iter().map(|entry| entry.provider.prepare(bay, &terms)).collect();
            let outcomes = || {
                entries.iter().zip(&prepared).filter(|(entry, _)| entry.is_available(is_optional))
            };
            let refusal = outcomes().find_map(|(_, plan)| plan.as_ref().err().cloned());
            let refusal = refusal.filter(|_| outcomes().all(|(_, plan)| plan.is_err()));
            let failures = prepared.iter().filter_map(|plan| plan.as_ref().err());
            for error in
                failures.filter(|it| refusal.is_none() && it.kind() != ErrorKind::Unsupported)
            {
                tracing::warn!("{op} does without one of its providers: {error}");
            }
            let plans: Vec<_> = prepared.into_iter().flatten().collect();

            let mut state = self.state.lock();
            if self.version() != version {
                continue;
            }
            if let Some(refusal) = refusal {
                return Err(refusal);
            }
            // Its only provider may be about to give way to a build that lacks the op.
            if !is_secure(&plans, &state.entries) {
                self.changed.wait(&mut state);
                continue;
            }
            let shapes = state.shapes_for(op, space.memory());
            let (device, bay) = (device.clone(), bay.clone());
            let cell = Arc::new(OpCell {
                definition,
                attributes,
                terms,
                device,
                plans: ArcSwap::default(),
                shapes,
                bay,
                is_optional,
            });
            let handle = Handle { cell: cell.clone(), plans };
            handle.relist(&state.entries);
            return Ok(Some((state.handles.insert(handle), cell)));
        }
    }

    /// Whether a provider that a new handle could rest on has a plan for the handle at `index`.
    pub(crate) fn is_provided(&self, index: usize) -> bool {
        let state = self.state.lock();
        let handle = &state.handles[index];
        handle.has_any(state.entries.iter().filter(|it| it.is_available(handle.cell.is_optional)))
    }

    pub(crate) fn close(&self, index: usize) {
        let handle = self.state.lock().handles.remove(index);
        handle.cell.plans.store(Arc::default());
    }
}

impl State {
    fn shapes_for(&mut self, op: &str, memory: Option<OpMemory>) -> Arc<OpShapes> {
        let known = self.shapes.iter().position(|(name, sort, _)| name == op && *sort == memory);
        let index = known.unwrap_or_else(|| {
            self.shapes.push((op.to_owned(), memory, Arc::default()));
            self.shapes.len() - 1
        });
        self.shapes[index].2.clone()
    }
}
