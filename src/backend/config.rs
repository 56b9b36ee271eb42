//! A kernel template's knobs, their constraints, and the configurations that they leave.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::RangeInclusive;

use serde::{Deserialize, Deserializer, Serialize};

use crate::error::{Result, ensure, error};

/// One way to run a problem: a kernel template, and a value for each of its knobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    template: String,
    #[serde(deserialize_with = "without_aliases")]
    knobs: BTreeMap<String, u32>,
    #[serde(skip)]
    specialization: Specialization,
}

/// How far a compiled kernel is specialized for one batch size and sequence length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Specialization {
    /// It is the fastest for these lengths, and may serve few others.
    #[default]
    Exact,
    /// It serves any lengths.
    General,
    /// Exact if that has been compiled already, and otherwise general.
    Compiled,
}

impl Config {
    /// A template that has no knobs.
    pub(crate) fn plain(template: &str) -> Self {
        Self { template: template.into(), knobs: BTreeMap::new(), specialization: Specialization::Exact }
    }

    pub(crate) fn specialization(&self) -> Specialization {
        self.specialization
    }

    pub(crate) fn with_specialization(&self, specialization: Specialization) -> Self {
        Self { specialization, ..self.clone() }
    }

    /// The name of the kernel template.
    pub fn template(&self) -> &str {
        &self.template
    }

    /// The value of a knob, if the template has it.
    pub fn knob(&self, name: &str) -> Option<u32> {
        find_knob(&self.knobs, name).copied()
    }

    /// Bounds that allow only this configuration.
    pub(crate) fn as_bounds(&self) -> Bounds {
        let template = Bounds::default().template(&self.template);
        self.knobs.iter().fold(template, |bounds, (name, &value)| bounds.knob(name, value..=value))
    }

    /// The knobs' values, in the order of their names.
    pub(crate) fn values(&self) -> impl Iterator<Item = u32> {
        self.knobs.values().copied()
    }
}

/// Equality ignores the specialization, which says only how a configuration is compiled.
impl PartialEq for Config {
    fn eq(&self, other: &Self) -> bool {
        (&self.template, &self.knobs) == (&other.template, &other.knobs)
    }
}

impl Eq for Config {}

impl Hash for Config {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.template, &self.knobs).hash(state);
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.template)?;
        self.knobs.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

/// Knobs that an earlier release named otherwise, as `(name, alias)`. Stored schedules and users' flags have both.
const KNOB_ALIASES: [(&str, &str); 3] =
    [("warpgroups", "groups"), ("consumers", "teams"), ("group_size", "team")];

fn without_aliases<'a, D: Deserializer<'a>>(from: D) -> Result<BTreeMap<String, u32>, D::Error> {
    let own =
        |name: String| KNOB_ALIASES.iter().find(|each| each.1 == name).map_or(name, |each| each.0.into());
    Ok(BTreeMap::deserialize(from)?.into_iter().map(|(name, value)| (own(name), value)).collect())
}

/// Looks a knob up by its name or by its alias.
fn find_knob<'a, T>(knobs: &'a BTreeMap<String, T>, name: &str) -> Option<&'a T> {
    let names = KNOB_ALIASES.iter().find(|(own, alias)| [*own, *alias].contains(&name));
    names.map_or_else(|| knobs.get(name), |(own, alias)| knobs.get(*own).or(knobs.get(*alias)))
}

/// A configuration for each signature.
pub(crate) type Pins = BTreeMap<String, Config>;

/// Limits on the configurations that a device may choose from. The default leaves each template its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    template: Option<String>,
    knobs: BTreeMap<String, RangeInclusive<u32>>,
    /// Configurations fixed by `--schedule`. They override every other bound.
    #[serde(skip)]
    pins: Option<Pins>,
    /// Whether an earlier release wrote that schedule, whose planner formed some steps differently.
    #[serde(skip)]
    pins_are_released: bool,
}

impl Bounds {
    pub(crate) fn pinned(pins: Pins) -> Self {
        Self { pins: Some(pins), ..Self::default() }
    }

    pub(crate) fn with_released_pins(self, pins_are_released: bool) -> Self {
        Self { pins_are_released, ..self }
    }

    pub(crate) fn pins_are_released(&self) -> bool {
        self.pins_are_released
    }

    pub(crate) fn pins(&self) -> Option<&Pins> {
        self.pins.as_ref()
    }

    /// Replaces a knob's default range, in every template that has it, with a narrower or a wider one.
    #[must_use]
    pub fn knob(mut self, name: &str, range: RangeInclusive<u32>) -> Self {
        self.knobs.insert(name.into(), range);
        self
    }

    /// Allows only this template.
    #[must_use]
    pub fn template(self, name: &str) -> Self {
        Self { template: Some(name.into()), ..self }
    }

    /// The same limits on knobs, in any template.
    pub(crate) fn any_template(&self) -> Self {
        Self { template: None, ..self.clone() }
    }

    /// Refuses a template or a knob that none of the chosen configurations has, as it is likely misspelt.
    pub(crate) fn check_applied(&self, chosen: &[Config]) -> Result<()> {
        if let Some(name) = &self.template {
            ensure!(
                chosen.iter().any(|config| config.template == *name),
                "no step has the template {name:?}"
            );
        }
        for name in self.knobs.keys() {
            ensure!(chosen.iter().any(|config| config.knob(name).is_some()), "no step has the knob {name:?}");
        }
        Ok(())
    }

    pub(crate) fn allows_template(&self, name: &str) -> bool {
        self.template.as_deref().is_none_or(|only| only == name)
    }
}

/// A choice that a template leaves open.
pub(crate) struct Knob {
    pub name: &'static str,
    /// Every value that the template can express.
    pub values: &'static [u32],
    /// The range that is searched unless [`Bounds`] give another.
    pub default_range: RangeInclusive<u32>,
}

impl Knob {
    /// A knob whose values are all worth trying.
    pub(crate) const fn new(name: &'static str, values: &'static [u32]) -> Self {
        Self { name, values, default_range: 0..=u32::MAX }
    }
}

struct Constraint<'a, const KNOBS: usize> {
    rule: &'static str,
    holds: Box<dyn Fn([u32; KNOBS]) -> bool + 'a>,
    /// Whether a kernel that breaks it would be wrong, rather than slow.
    is_needed: bool,
}

/// The one declaration of a template's knobs and the constraints among them, for one problem.
pub(crate) struct Space<'a, const KNOBS: usize> {
    template: &'static str,
    knobs: [Knob; KNOBS],
    /// See [`Self::added_from`].
    first_added: usize,
    constraints: Vec<Constraint<'a, KNOBS>>,
}

impl<'a, const KNOBS: usize> Space<'a, KNOBS> {
    pub(crate) fn new(template: &'static str, knobs: [Knob; KNOBS]) -> Self {
        Self { template, knobs, first_added: KNOBS, constraints: Vec::new() }
    }

    pub(crate) fn template(&self) -> &'static str {
        self.template
    }

    /// Adds a constraint on the knobs' values. `rule` completes "no configuration meets the rule that ...".
    pub(crate) fn require(mut self, rule: &'static str, holds: impl Fn([u32; KNOBS]) -> bool + 'a) -> Self {
        self.constraints.push(Constraint { rule, holds: Box::new(holds), is_needed: true });
        self
    }

    /// Adds a soft constraint, which only prunes slow settings from the search. It is ignored when the bounds name the
    /// template and fix every knob.
    pub(crate) fn prefer(mut self, rule: &'static str, holds: impl Fn([u32; KNOBS]) -> bool + 'a) -> Self {
        self.constraints.push(Constraint { rule, holds: Box::new(holds), is_needed: false });
        self
    }

    /// The position of the first constraint that a setting breaks.
    fn broken(&self, setting: [u32; KNOBS], is_asked_for: bool) -> Option<usize> {
        self.constraints.iter().position(|each| (each.is_needed || !is_asked_for) && !(each.holds)(setting))
    }

    /// Every legal setting of the knobs. If there is none, the error names the bound or the constraint that is to blame.
    pub(crate) fn enumerate(&self, bounds: &Bounds) -> Result<Vec<[u32; KNOBS]>> {
        let template = self.template;
        let mut choices = Vec::new();
        for Knob { name, values, default_range } in &self.knobs {
            let range = find_knob(&bounds.knobs, name).unwrap_or(default_range);
            let allowed: Vec<u32> = values.iter().copied().filter(|value| range.contains(value)).collect();
            if allowed.is_empty() {
                return Err(error!(
                    Unsupported,
                    "{template}: {name} is one of {values:?}, and none is in {range:?}"
                ));
            }
            choices.push(allowed);
        }
        let (mut legal, mut furthest_broken) = (Vec::new(), 0);
        let is_pinned = |knob: &Knob| {
            find_knob(&bounds.knobs, knob.name).is_some_and(|range| range.start() == range.end())
        };
        let is_asked_for = bounds.template.is_some() && self.knobs.iter().all(is_pinned);
        for_each_setting(
            &choices,
            &mut [0; KNOBS],
            &mut |setting| match self.broken(setting, is_asked_for) {
                Some(broken) => furthest_broken = furthest_broken.max(broken),
                None => legal.push(setting),
            },
        );
        if legal.is_empty() {
            let rule = self.constraints[furthest_broken].rule;
            return Err(error!(Unsupported, "{template}: no configuration meets the rule that {rule}"));
        }
        Ok(legal)
    }

    pub(crate) fn config(&self, setting: [u32; KNOBS]) -> Config {
        let knobs = self.knobs.iter().map(|knob| knob.name.to_owned()).zip(setting).collect();
        Config { knobs, ..Config::plain(self.template) }
    }

    /// Marks the knobs from this position on as newer than a release. A stored configuration that lacks one means its
    /// first value, which must give the kernel of that release.
    pub(crate) fn added_from(self, first_added: usize) -> Self {
        Self { first_added, ..self }
    }

    /// The setting that `config` names. It is an error if a knob is missing, or has a value that the template lacks.
    pub(crate) fn named_setting(&self, config: &Config) -> Result<[u32; KNOBS]> {
        let mut setting = [0; KNOBS];
        for (position, Knob { name, values, .. }) in self.knobs.iter().enumerate() {
            let unset = (position >= self.first_added).then(|| values[0]);
            let value = config.knob(name).or(unset).filter(|value| values.contains(value));
            setting[position] =
                value.ok_or_else(|| error!(Invalid, "{config}: {name} must be one of {values:?}"))?;
        }
        Ok(setting)
    }

    /// Refuses a setting in which the kernel would be wrong.
    pub(crate) fn check(&self, setting: [u32; KNOBS]) -> Result<()> {
        let Some(broken) = self.broken(setting, true) else { return Ok(()) };
        Err(error!(
            Invalid,
            "{} breaks the rule that {}",
            self.config(setting),
            self.constraints[broken].rule
        ))
    }
}

/// Visits the Cartesian product of `choices`, which are the values of the last `choices.len()` knobs.
fn for_each_setting<const KNOBS: usize>(
    choices: &[Vec<u32>],
    setting: &mut [u32; KNOBS],
    visit: &mut impl FnMut([u32; KNOBS]),
) {
    let Some((values, later)) = choices.split_first() else { return visit(*setting) };
    for &value in values {
        setting[KNOBS - choices.len()] = value;
        for_each_setting(later, setting, visit);
    }
}
