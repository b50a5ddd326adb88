//! The [`Admin`] calls that `abreast cluster export`, `import` and `abreast mirror` need beyond the others.

use abreast_net::admin::AdminChange;
use abreast_net::backup::{AlterGroupSettings, ExportMetadata, ExportedMetadata};
use abreast_net::mirror::MirrorRequest;
use abreast_net::scram::Verifier;

use crate::cluster::{Fanout, millis};
use crate::{Admin, Error};

impl Admin {
    /// Changes a group's own settings, such as `consumer.session.timeout.ms`. `None` removes a value. The cluster needs
    /// feature level 2.
    pub async fn alter_group_settings(
        &self,
        group: &str,
        settings: impl IntoIterator<Item = (String, Option<String>)>,
    ) -> Result<(), Error> {
        let timeout = millis(self.cluster.request_timeout.mul_f32(0.9));
        let request = AlterGroupSettings { group: group.into(), settings: settings.into_iter().collect(), timeout };
        let reply = self.cluster.call(&request, Fanout::FORWARDED, |_| Ok(())).await;
        let altered = reply.map_err(|error| error.clone().with_may_have_landed(!error.is_definite_failure()))?;
        self.cluster.require_version(altered.version);
        Ok(())
    }

    #[doc(hidden)]
    pub async fn export_metadata(&self) -> Result<ExportedMetadata, Error> {
        self.cluster.call_fresh(&ExportMetadata, |reply| reply.version).await
    }

    #[doc(hidden)]
    pub async fn mirror_request(&self, json: Vec<u8>) -> Result<Vec<u8>, Error> {
        // A promotion takes seconds, and should not run on two nodes at once.
        let fanout = Fanout { initial: 1, hedge_delay: std::time::Duration::from_secs(30) };
        let reply = self.cluster.call(&MirrorRequest(json), fanout, |_| Ok(())).await?;
        self.cluster.require_version(reply.version);
        Ok(reply.json)
    }

    #[doc(hidden)]
    pub async fn set_verifiers(&self, user: &str, verifiers: Vec<Verifier>) -> Result<(), Error> {
        self.change(AdminChange::AlterUser { name: user.into(), set: verifiers, delete: Vec::new() }).await
    }
}
