# PIPELINE DEFINITION
# Name: lorimer-warm-start-stage
# Description: Train on demonstrations, if the settings ask for any.
# Inputs:
#    image: str
#    run: str
# Outputs:
#    checkpoint: system.Model
components:
  comp-warm-start:
    executorLabel: exec-warm-start
    inputDefinitions:
      artifacts:
        base_model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          isOptional: true
        tasks:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          isOptional: true
      parameters:
        run:
          description: Where the run is stored, as `start` gave it.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        checkpoint:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-warm-start:
      container:
        args:
        - stage
        - warm-start
        - --retries=2
        - --run={{$.inputs.parameters['run']}}
        - --output=checkpoint={{$.outputs.artifacts['checkpoint'].path}}
        - --kubeflow-input={{$}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 1.0
          memoryRequest: 2.147483648
          resourceCpuRequest: '1'
          resourceMemoryRequest: 2Gi
pipelineInfo:
  description: Train on demonstrations, if the settings ask for any.
  name: lorimer-warm-start-stage
root:
  dag:
    outputs:
      artifacts:
        checkpoint:
          artifactSelectors:
          - outputArtifactKey: checkpoint
            producerSubtask: warm-start
    tasks:
      warm-start:
        cachingOptions: {}
        componentRef:
          name: comp-warm-start
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            run:
              componentInputParameter: run
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 2
        taskInfo:
          name: warm-start
  inputDefinitions:
    parameters:
      image:
        description: The CPU stage image that `make images` pushed, like registry.example.com/team/lorimer:TAG.
        parameterType: STRING
      run:
        description: Where the run is stored, as `start` gave it.
        parameterType: STRING
  outputDefinitions:
    artifacts:
      checkpoint:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-warm-start:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
