//! Kubernetes Events. Many can read them, and models do, so none holds a word that an agent or a baseline supplied.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use guard_engine::ids::StoryId;
use guard_engine::pods::{BaselineFault, event_message};
use guard_engine::story::{Headline, Pod};
use k8s_openapi::api::core::v1::{ConfigMap, Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client, Resource, ResourceExt};
use tokio::time::{sleep, timeout};
use turnguard::admin::{Request, StoryFilter};
use turnguard::report::hostname;

use super::RETRY;
use super::daemon::ask;

/// After each Event for a story. The stories that come meanwhile share one Event for each pod.
const EVENT_PAUSE: Duration = Duration::from_secs(2);
const API_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct EventWriter {
    client: Client,
    own_pod: String,
}

fn reference(Pod { namespace, name, uid, container, .. }: &Pod) -> ObjectReference {
    let [api_version, kind, namespace, name, uid, field_path] =
        ["v1", "Pod", namespace, name, uid, &format!("spec.containers{{{container}}}")]
            .map(|it| Some(it.to_owned()));
    ObjectReference { api_version, kind, namespace, name, uid, field_path, resource_version: None }
}

impl EventWriter {
    pub fn new(client: Client, own_pod: &str) -> Self {
        Self { client, own_pod: own_pod.to_owned() }
    }

    /// Of Events with one `name`, only the first is made.
    async fn write(
        &self,
        about: ObjectReference,
        name: Option<String>,
        reason: &str,
        message: String,
    ) {
        let api = Api::<Event>::namespaced(
            self.client.clone(),
            about.namespace.as_deref().unwrap_or_default(),
        );
        let event = Event {
            metadata: ObjectMeta {
                generate_name: name.is_none().then(|| "turnguard-".into()),
                name,
                ..ObjectMeta::default()
            },
            involved_object: about,
            type_: Some("Warning".into()),
            reason: Some(reason.into()),
            message: Some(message),
            source: Some(EventSource {
                component: Some("turnguard".into()),
                host: Some(hostname()),
            }),
            first_timestamp: Some(Time(Timestamp::now())),
            last_timestamp: Some(Time(Timestamp::now())),
            count: Some(1),
            ..Event::default()
        };
        match timeout(API_PATIENCE, api.create(&PostParams::default(), &event)).await {
            Ok(Ok(_)) => {}
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
            Ok(Err(error)) => eprintln!("warning: an Event is lost: {error}"),
            Err(error) => eprintln!("warning: an Event is lost: {error}"),
        }
    }

    pub async fn unguarded(&self, pod: &Pod, cause: &str) {
        self.write(
            reference(pod),
            None,
            "Unguarded",
            format!("turnguard cannot guard this container: {cause}"),
        )
        .await;
    }

    /// No container's start waits for it.
    pub fn refused(&self, map: &ConfigMap, fault: BaselineFault) {
        let name = format!(
            "turnguard-{}-{}",
            map.uid().unwrap_or_default(),
            map.resource_version().unwrap_or_default()
        );
        let message = format!(
            "This is not in force, because {fault}. The former baseline stays. For more: kubectl exec -n {} {} -- turnguard status",
            self.client.default_namespace(),
            self.own_pod
        );
        let (own, about) = (self.clone(), map.object_ref(&()));
        tokio::spawn(async move { own.write(about, Some(name), "BaselineRefused", message).await });
    }

    pub async fn follow_stories(&self) -> Result<Infallible> {
        // The daemon starts after this, so any story that is older has had its Event.
        let (started, mut after) = (Timestamp::now(), StoryId(0));
        loop {
            let filter =
                StoryFilter { since: Some(started), after: Some(after), ..StoryFilter::default() };
            let Ok(stories) = ask::<Vec<Headline>>(Request::Stories(filter)).await else {
                sleep(RETRY).await;
                continue;
            };
            after = stories.first().map_or(after, |it| it.id);
            let mut by_pod = BTreeMap::<_, Vec<_>>::new();
            for story in stories.iter().filter(|it| it.first_seen >= started) {
                story
                    .pod
                    .iter()
                    .for_each(|pod| by_pod.entry(&pod.uid).or_default().push((pod, story)));
            }
            for own in by_pod.values() {
                let (pod, newest) = own[0];
                let message = event_message(
                    newest,
                    &Vec::from_iter(own[1..].iter().map(|it| it.1)),
                    &self.own_pod,
                    self.client.default_namespace(),
                );
                self.write(reference(pod), None, "AttackStory", message).await;
                sleep(EVENT_PAUSE).await;
            }
        }
    }
}
