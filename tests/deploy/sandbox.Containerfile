# Holds a pod's namespaces. Kubernetes' own image for that needs a registry.
ARG BASE
FROM $BASE
ENTRYPOINT ["sleep", "infinity"]
