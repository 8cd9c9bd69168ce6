"""GraphQL operations on artifacts."""

import base64

from .runs import NOW, connection, project_node
from .store import Rejected, StoredArtifact


class ArtifactOperations:
    def XXHashDigestsEnabled(self, query, variables):
        return {"entity": {"xxhashDigestsEnabled": False}}

    def FetchArtifactDigestAlgorithm(self, query, variables):
        return {"project": {"artifactType": None}}

    def ArtifactType(self, query, variables):
        return {"project": {"artifact": None}}

    def CreateArtifact(self, query, variables):
        given = variables["input"]
        run = self.store.find(given["entityName"], given["projectName"], given["runName"])
        if run is None:
            raise Rejected(404, "run not found")
        artifact = StoredArtifact(f"artifact{len(self.store.artifacts)}", run, given, 0)
        versions = [
            other
            for other in self.store.artifacts.values()
            if other.collection == artifact.collection and other.state == "COMMITTED"
        ]
        artifact.version = len(versions)
        if versions and versions[-1].given["digest"] == given["digest"]:
            artifact = versions[-1]  # The same content makes no new version.
        self.store.artifacts[artifact.id] = artifact
        sequence = {"latestArtifact": {"id": versions[-1].id} if versions else None}
        node = {"id": artifact.id, "state": artifact.state, "artifactSequence": sequence}
        return {"createArtifact": {"artifact": node}}

    def CreateArtifactManifest(self, query, variables):
        return {"createArtifactManifest": self._manifest(variables["artifactID"])}

    def UpdateArtifactManifest(self, query, variables):
        return {"updateArtifactManifest": self._manifest(variables["artifactManifestID"])}

    def CreateArtifactFiles(self, query, variables):
        nodes = []
        for file in variables["input"]["artifactFiles"]:
            path = f"/artifacts/{base64.b64decode(file['md5']).hex()}"
            nodes.append(
                {
                    "storagePath": path,
                    "uploadUrl": self.files_url + path,
                    "uploadHeaders": [],
                    "artifact": {"id": file["artifactID"]},
                }
            )
        return {"createArtifactFiles": {"files": connection(nodes)}}

    def CommitArtifact(self, query, variables):
        artifact = self.store.artifacts[variables["artifactID"]]
        artifact.state = "COMMITTED"
        return {"commitArtifact": {"artifact": {"id": artifact.id, "digest": artifact.given["digest"]}}}

    def ArtifactByID(self, query, variables):
        return {"artifact": self.artifact_node(self.store.artifacts[variables["id"]])}

    def FetchArtifactManifest(self, query, variables):
        url = f"{self.files_url}/manifests/{variables.get('id') or variables['artifact_id']}"
        return {"artifact": {"currentManifest": {"file": {"directUrl": url}}}}

    ArtifactManifest = FetchArtifactManifest

    def _manifest(self, artifact_id):
        file = {
            "id": artifact_id,
            "uploadUrl": f"{self.files_url}/manifests/{artifact_id}",
            "uploadHeaders": [],
        }
        return {"artifactManifest": {"id": artifact_id, "file": file}}

    def artifact_node(self, artifact):
        entity, project, name = artifact.collection
        given = artifact.given
        collection = {
            "__typename": "ArtifactSequence",
            "name": name,
            "project": project_node(entity, project),
        }
        return {
            "__typename": "Artifact",
            "id": artifact.id,
            "artifactSequence": collection,
            "versionIndex": artifact.version,
            "artifactType": {"name": given["artifactTypeName"]},
            "description": given.get("description"),
            "metadata": given.get("metadata"),
            "ttlDurationSeconds": -1,
            "ttlIsInherited": True,
            "tags": [],
            "historyStep": given.get("historyStep"),
            "state": artifact.state,
            "size": 0,
            "digest": given["digest"],
            "digestAlgorithm": given.get("digestAlgorithm") or "MANIFEST_MD5",
            "commitHash": artifact.id,
            "fileCount": 1,
            "createdAt": NOW,
            "updatedAt": NOW,
            "aliases": [
                {"__typename": "ArtifactAlias", "id": alias, "alias": alias, "artifactCollection": collection}
                for alias in [f"v{artifact.version}", *(each["alias"] for each in given.get("aliases") or [])]
            ],
        }
