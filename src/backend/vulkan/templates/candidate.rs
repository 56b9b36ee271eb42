//! A template that has accepted a problem, with the number of its knobs erased so that one list can hold several.

use std::rc::Rc;

use crate::backend::vulkan::shader::Shader;
use crate::backend::{Bounds, Config, Space};
use crate::error::Result;

type Call<'a, Argument, Item> = Box<dyn Fn(&Argument) -> Result<Vec<Item>> + 'a>;

pub(super) struct Candidate<'a> {
    pub name: &'static str,
    /// The legal configurations, the likely fastest first.
    pub configurations: Call<'a, Bounds, Config>,
    /// Checks a configuration, and builds its shaders.
    pub build: Call<'a, Config, Shader>,
}

impl<'a> Candidate<'a> {
    /// `cost` ranks the settings of the knobs: the lower, the likely faster.
    pub fn new<const KNOBS: usize>(
        space: Space<'a, KNOBS>,
        cost: impl Fn([u32; KNOBS]) -> f64 + 'a,
        build: impl Fn([u32; KNOBS]) -> Result<Shader> + 'a,
    ) -> Self {
        Self::of_stages(space, cost, move |setting| Ok(vec![build(setting)?]))
    }

    /// As [`new`](Self::new), for a template of several shaders.
    pub fn of_stages<const KNOBS: usize>(
        space: Space<'a, KNOBS>,
        cost: impl Fn([u32; KNOBS]) -> f64 + 'a,
        build: impl Fn([u32; KNOBS]) -> Result<Vec<Shader>> + 'a,
    ) -> Self {
        let space = Rc::new(space);
        let searched = Rc::clone(&space);
        Self {
            name: space.template(),
            configurations: Box::new(move |bounds| {
                let mut settings = searched.enumerate(bounds)?;
                settings.sort_by(|&a, &b| cost(a).total_cmp(&cost(b)));
                Ok(settings.into_iter().map(|setting| searched.config(setting)).collect())
            }),
            build: Box::new(move |config| {
                let setting = space.named_setting(config)?;
                space.check(setting)?;
                build(setting)
            }),
        }
    }
}

/// How many doublings lie between a knob's value and the one that is likely best.
pub(super) fn distance(value: u32, best: usize) -> f64 {
    (f64::from(value) / best.max(1) as f64).log2().abs()
}
